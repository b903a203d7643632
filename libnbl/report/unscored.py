"""The answer for a dataset that has class names and no labels."""

from libnbl.report.names import Names
from libnbl.report.section import Section
from libnbl.results.results import Results


def unscored_section(results: Results, names: Names) -> Section:
    sentences = [
        f"For {names.dataset(each.dataset)}, {names.pair((each.backbone, each.head))} was saved, and predict uses it. "
        f"Its error is withheld, because {each.withheld}."
        for each in results.advice.datasets
        if not each.m
    ]
    return Section("A classifier from the class names alone", sentences, leads=True)
