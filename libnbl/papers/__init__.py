"""Zheng et al. 2023 and Li and Liu 2021 as additions to a study: work, report sections, and metrics to track."""

from collections.abc import Iterator

from libnbl.cache.versions import FITTING_VERSION
from libnbl.config.study import Study
from libnbl.engine.active import CURVE_WORK
from libnbl.engine.final_fit import FinalFit
from libnbl.engine.work import Work
from libnbl.hashing import digest_values
from libnbl.papers.bounds import BoundedFit, CheckConsistency
from libnbl.papers.bounds_section import bounds_section
from libnbl.papers.diagnostics import Diagnose
from libnbl.papers.simulation import Search
from libnbl.papers.simulation_section import simulation_section
from libnbl.papers.zheng_section import zheng_section
from libnbl.report.names import Names
from libnbl.report.section import Section
from libnbl.results.extras import ExtraCurves, ExtraMetrics
from libnbl.results.results import Results

FIT_METRICS: ExtraMetrics = {"bounds": lambda row: {f"{row['kind']}/{row['name']}": row["value"]}}


def work_for(study: Study) -> list[type[Work]]:
    """List the kinds of work that this study asks for."""
    kinds: list[type[Work]] = [BoundedFit, CheckConsistency] if study.bounds else CURVE_WORK[study.sampling]
    return [*kinds, FinalFit, Diagnose, *[Search] * bool(study.simulation)]


def sections(results: Results) -> list[Section]:
    """Make the papers' sections of the report. One that has nothing to show is empty."""
    names = Names(results.record)
    return [simulation_section(results), zheng_section(results, names), bounds_section(results, names)]


def curves(results: Results) -> Iterator[ExtraCurves]:
    """Give the simulation as curves over the dimension, for each class count and head."""
    if "simulation" not in results.tables:
        return
    record, searches = results.record.model_dump(mode="json")["simulation"], results.tables["simulation"].to_pylist()
    for classes, head in dict.fromkeys((row["classes"], row["head"]) for row in searches):
        identity = record["heads"][head]
        yield ExtraCurves(
            {"dataset": "gaussian-mixture", "classes": classes, "head": head},
            digest_values(identity, record["goal"], FITTING_VERSION),
            record["goal"] | identity["parameters"],
            [row for row in searches if (row["classes"], row["head"]) == (classes, head)],
            step="dimension",
            metric="m_converged",
        )
