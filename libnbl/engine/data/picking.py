"""Labels that a model picked are no sample of the data. They are trained on, and kept out of every stated error."""

import pyarrow as pa
import pyarrow.compute as pc

from libnbl.curves.selection_bias import LEAST_POOL_ROWS, Bias
from libnbl.datasets.picks import PASSED_OVER

BY_MODEL = (pc.field("picked") == "model") & pc.field("label").is_valid()
LEAST_RANDOM_ROWS = 20
_POOL_ROWS_TO_COMPARE = 500
_MOST_PASSED_OVER = 0.2
_MARK_THEM = (
    f'label at least {LEAST_RANDOM_ROWS} more at random, and mark the earlier ones "model" in a column named picked'
)
WITHHELD: dict[Bias, str] = {
    "harder": "the labelled rows are much harder than the unlabelled ones, as when the least confident were picked, "
    f"so they are no random sample; {_MARK_THEM}",
    "easier": "the labelled rows are much easier than the unlabelled ones, as when only clear cases were picked, "
    f"so they are no random sample; {_MARK_THEM}",
    "unlike": "most unlabelled rows are unlike any labelled one, so the labels are no random sample of them; "
    f"leave them out if they are other data, or else {_MARK_THEM}",
}


def share_passed_over(rows: pa.Table, notes: list[str]) -> tuple[float, str | None]:
    """Give the share of the random picks that the user passed over, and why the error is withheld if it is large.

    People pass over the hard images, so any of those may be a mistake that the scored rows do not show.
    """
    if not (count := len(rows.filter((pc.field("picked") == PASSED_OVER) & pc.field("label").is_null()))):
        return 0.0, None
    picks = count + len(rows.filter(pc.field("label").is_valid() & ~BY_MODEL))
    notes.append(
        f"Random picks that were skipped or left empty: {count:,} of {picks:,}. "
        "The upper end of the error's interval, and --accuracy, count them as mistakes."
    )
    cause = (
        f"{count:,} of the {picks:,} random picks were skipped or left empty, so the others are no sample of the "
        "images; label them in the table, with a class such as Other if none fits, or delete images that do not belong"
    )
    return count / picks, cause if count > _MOST_PASSED_OVER * picks else None


def with_enough_random_rows(rows: pa.Table, notes: list[str]) -> tuple[pa.Table, str | None]:
    """Check that enough rows can be scored. If not, treat all as random, and return why the error is withheld.

    The heads can then still be ranked.
    """
    if not (picked := len(rows.filter(BY_MODEL))):
        return rows, None
    test = rows.filter(pc.field("role") == "test")
    candidates = test if len(test) else rows.filter(pc.field("label").is_valid())
    if (random := len(candidates.filter(~BY_MODEL))) >= min(LEAST_RANDOM_ROWS, len(candidates)):
        notes.append(f"Labels that a model picked, which are trained on but not scored: {picked:,}.")
        return rows, None
    return rows.set_column(rows.column_names.index("picked"), "picked", pa.repeat("random", len(rows))), (
        f"only {random} of the {'test' if len(test) else 'labelled'} rows were picked at random, and those that a "
        f"model picked are no sample of the data; label at least {LEAST_RANDOM_ROWS - random} more at random"
    )


def with_random_test_rows(rows: pa.Table, is_given: bool) -> pa.Table:
    """Keep for the saved head alone what a model picked from the test part, or from a unit that we hold out."""
    is_test = pc.field("role") == "test"
    is_moved = BY_MODEL & (is_test if is_given else pc.field("unit").isin(rows.filter(is_test)["unit"].unique()))
    moved = rows.filter(is_moved)
    moved = moved.set_column(rows.column_names.index("role"), "role", pa.repeat("validation", len(moved)))
    return pa.concat_tables([rows.filter(~is_moved), moved])


def with_sample_of_pool(rows: pa.Table, notes: list[str]) -> pa.Table:
    """For a study in which no head learns from unlabelled rows, keep only enough to compare the labelled ones with."""
    if not rows["label"].null_count:
        return rows
    pool, labelled = rows.filter(pc.field("label").is_null()), rows.filter(pc.field("label").is_valid())
    notes.append(f"Rows with no label, which only semi and auto use, and only for classes: {len(pool):,}.")
    if len(pool) < LEAST_POOL_ROWS or len(rows.filter(BY_MODEL)):
        return labelled
    notes.append(f"Up to {_POOL_ROWS_TO_COMPARE} of those are read, to check that the labels are a random sample.")
    sample = pool.sort_by("id")[:_POOL_ROWS_TO_COMPARE]
    return pa.concat_tables([labelled, sample.filter(~pc.field("is_unreadable"))])
