"""The share of new rows that `nbl predict --accuracy` will accept."""

from libnbl.errors import InputError
from libnbl.report.names import Names
from libnbl.report.section import Grid, Section
from libnbl.results.results import Results

_ACCURACIES = (0.8, 0.9, 0.95, 0.98, 0.99)


def acceptance_section(results: Results, names: Names, dataset: str) -> Section:
    """Ask the saved head that `predict` uses, so that the page and the command cannot disagree."""
    rows = names.row_noun(dataset)
    title = f"How many new {rows} can be labelled automatically, for {names.dataset(dataset)}"
    try:
        probe = results.probe(dataset)
        shares = [probe.accepted_share(accuracy) for accuracy in _ACCURACIES]
    except InputError as error:
        return Section(title, [f"This cannot be said: {str(error).replace(f'{results.folder}/', '').rstrip('.')}."])
    if not any(shares):
        cause = probe.head.about.get("withheld") or (
            f"the held-out labels do not show an accuracy of even {100 * _ACCURACIES[0]:g} % for the surest {rows}. "
            "More labels may change that"
        )
        return Section(title, [f"nbl predict --accuracy will accept none of the {rows}, because {cause}."])
    (advice,) = (each for each in results.advice.datasets if each.dataset == dataset)
    sentence = (
        f"With --accuracy, nbl predict accepts the {rows} that the head is surest of, as many as held-out labels show "
        f"to be that accurate together, and leaves the others for you to check. The shares are those of "
        f"{names.pair((str(advice.saved_backbone), str(advice.saved_head)))}, on {rows} like the labelled ones."
    )
    cells = [
        [f"--accuracy {accuracy:g}", f"{100 * share:.0f} %" if share else "none"]
        for accuracy, share in zip(_ACCURACIES, shares, strict=True)
    ]
    note = "" if all(shares) else "Where none is accepted, the held-out labels do not show that accuracy."
    return Section(title, [sentence], [Grid("", ["accuracy asked for", f"{rows} accepted"], cells, 1, note, shares)])
