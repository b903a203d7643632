"""Makes a dataset ready for a study: clears it of rows that cannot be used, splits it, and fixes its order."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array
from libnbl.config.keys import DatasetSpec
from libnbl.config.study import Study
from libnbl.curves.active_design import DESIGNS
from libnbl.curves.design import FOLDS, ROLES
from libnbl.curves.targets import TARGETS
from libnbl.datasets.builtin import BUILTIN
from libnbl.engine.data.copies import CopySearch
from libnbl.engine.data.dataset import HAS_LABEL, PreparedDataset, content_ids, label_list
from libnbl.engine.data.groups import copy_numbers, numbered_units, with_groups
from libnbl.engine.data.picking import (
    BY_MODEL,
    share_passed_over,
    with_enough_random_rows,
    with_random_test_rows,
    with_sample_of_pool,
)
from libnbl.engine.data.splits import with_own_split
from libnbl.engine.data.survey import Survey
from libnbl.engine.extraction import take_rows
from libnbl.errors import InputError, NoLabels, some
from libnbl.machine import release_memory

_MOST_NAMES_LISTED = 200
# Up to here, a fifth of the rows is too small a test set to rank anything.
_MOST_ROWS_TO_CROSS_VALIDATE = 1000
_MOST_ROWS_IN_FOLDS = 100_000
# Rows that a model picked are never scored, so they count against that first limit only beyond this many.
_MOST_PICKED_ROWS_IN_FOLDS = 10_000


def prepare(
    spec: DatasetSpec,
    survey: Survey,
    study: Study,
    earlier_sides: pa.Table | None,
    unreadable: Mapping[str, str],
    search: CopySearch | None = None,
) -> PreparedDataset:
    """Give each usable row its role and unit, and build the dataset's design.

    `earlier_sides` has the last run's `id` and `test` columns. `unreadable` says why images cannot be decoded.
    """
    source, notes = survey.source, list(survey.source.notes)
    if source.rows["label"].null_count == len(source.rows):
        raise NoLabels("no row has a label")
    kind = TARGETS[source.target]
    validation = source.rows[:0] if source.validation_rows is None else source.validation_rows
    whole = pa.concat_tables([with_roles(source.rows), with_roles(validation, "validation")])
    whole = whole.set_column(whole.column_names.index("label"), "label", kind.as_written(whole["label"]))
    whole = with_groups(whole, spec.group_pattern)
    release_memory()
    # The work is done on a narrow table, in which numbers stand for digests and `row` is a place in the whole one.
    rows = numbered_units(whole, search.links if search else survey.links, notes)
    is_unreadable = pc.is_in(whole["pixels_id"], pa.array(unreadable, pa.string()))
    more = {"row": pa.array(np.arange(len(whole), dtype=np.int32)), "is_unreadable": is_unreadable}
    for name, column in (*more.items(), *((name, whole[name]) for name in ("label", "role", "picked"))):
        rows = rows.append_column(name, column)
    digests = whole["id"].take(np.unique(rows["id"], return_index=True)[1]).combine_chunks()
    if kind.has_independent_rows:
        if groups := pc.count_distinct(whole["group"]).as_py():
            notes.append(f"Groups, each of which a split of ours keeps on one side: {groups:,}.")
            if loose := whole["group"].filter(whole["label"].is_valid()).null_count:
                notes.append(f"Labelled rows whose group is empty, and which are taken as unrelated: {loose:,}.")
        if spec.name not in BUILTIN:  # A public benchmark is kept whole, so that its published figures hold.
            rows = _without_conflicts(rows, whole["name"], notes)

    release_memory()
    is_given, labelled = pc.any(pc.equal(rows["role"], "test")).as_py(), len(rows.filter(HAS_LABEL))
    passed_over, too_many_passed = (0.0, None) if is_given else share_passed_over(rows, notes)
    rows, too_few_random = with_enough_random_rows(rows, notes)
    withheld = too_many_passed or too_few_random
    is_few = labelled - min(len(rows.filter(BY_MODEL)), _MOST_PICKED_ROWS_IN_FOLDS) <= _MOST_ROWS_TO_CROSS_VALIDATE
    in_folds = not is_given and (is_few if study.evaluation == "auto" else study.evaluation == "cross-validation")
    if in_folds and labelled > _MOST_ROWS_IN_FOLDS:
        raise InputError(f"cross-validation has a limit of {_MOST_ROWS_IN_FOLDS:,} rows; leave evaluation at auto")
    if is_provisional := search is not None and search.links is None:
        notes.append("A run first looks for edited copies" + ("." if is_given else ", so this split is provisional."))
    if in_folds:
        notes.append(f"No split was given, so each seed is one repeat of stratified {FOLDS}-fold cross-validation.")
    elif not is_given:
        split = with_own_split(rows.filter(~BY_MODEL), kind, digests, earlier_sides, notes)
        rows = pa.concat_tables([split, rows.filter(BY_MODEL)])
    release_memory()
    rows = with_random_test_rows(rows, is_given)
    if not (study.uses_pool and kind.is_single_label):
        rows = with_sample_of_pool(rows, notes)
    # Unreadable images are left out after the split, so that the split is the same before and after they are found.
    if len(places := rows["row"].filter(rows["is_unreadable"])):
        without_unreadable(whole.take(places), unreadable, study.skip_unreadable, notes)  # Refuses them, or notes them.
        rows = rows.filter(~pc.field("is_unreadable"))

    rows = rows.sort_by([("id", "ascending"), ("label", "ascending")])
    train, test, validation, pool = (rows.filter(pc.field("role") == role) for role in ROLES)
    if not in_folds and not len(test):
        raise InputError("there are no test rows; a class needs two different rows or groups to give one")
    release_memory()
    _note_copies(rows, notes)
    _note_overlap(train, test, notes)
    parts = [
        train,
        test,
        _of_known_classes(validation, train, notes) if kind.is_single_label else validation,
        _apart_from(pool, train if in_folds else test, notes),
    ]
    rows = pa.concat_tables(parts)
    release_memory()
    ids = content_ids(digests)[rows["id"].to_numpy()]
    target = kind(label_list(rows["label"].drop_null()), len(train), ids[:, 0])
    sizes, profile = spec.sizes or study.sizes, study.profile_for(len(target.classes))
    design = DESIGNS[study.sampling](
        target,
        list(map(len, parts)),
        _design_units(rows, test),
        ids,
        whole_units=rows["unit"].to_numpy(),
        is_random=pc.not_equal(rows["picked"][: len(target.codes)], "model").to_numpy(),
        sampling=study.sampling,
        sizes=sizes,
        shots=None if sizes else study.shots,
        suggested_sizes=profile.sizes if profile else None,
        seeds=study.seeds,
    )
    if target.size_unit != "labels":
        notes.append(f"Sizes count {target.size_unit}, of which training has {design.sampler.size:,}.")
    for part, members in (("training", design.train), ("test", design.scored)):
        if absent := [repr(target.classes[code]) for code in np.flatnonzero(target.counts(members) == 0)]:
            notes.append(f"{target.noun.capitalize()} with no {part} rows: {some(absent)}.")
    if strays := sorted((spec.class_names or {}).keys() - set(target.classes)):
        if len(strays) == len(spec.class_names or ()):
            raise InputError(
                f"class_names has none of the labels ({some(target.classes)}); write each as LABEL = WORDS or, "
                "if those are folders and not classes, move them into one called unlabeled"
            )
        notes.append(f"Entries of class_names that are no row's label, and so are not used: {some(strays)}.")
    profile_name, has_own_split = profile.name if profile else None, not is_given and not in_folds
    release_memory()
    narrow, rows = rows, take_rows(whole.drop_columns(["role", "picked"]), rows["row"])
    for name in ("role", "picked", "copy", "unit"):
        rows = rows.append_column(name, narrow[name].combine_chunks())
    return PreparedDataset(
        spec, survey, rows, design, profile_name, has_own_split, notes, is_provisional, withheld, passed_over
    )


def with_roles(rows: pa.Table, usual_role: str = "train") -> pa.Table:
    """Replace the column `test` with `role`. A row that has no label is in the pool."""
    roles = pc.if_else(rows["label"].is_null(), "pool", pc.if_else(rows["test"], "test", usual_role))
    return rows.drop_columns("test").append_column("role", roles)


def _without_conflicts(rows: pa.Table, names: pa.ChunkedArray, notes: list[str]) -> pa.Table:
    """Leave out identical rows that have different labels, since nothing says which label is right."""
    ids = rows["id"].to_numpy()
    counts = rows.filter(np.bincount(ids)[ids] > 1).group_by("id").aggregate([("label", "count_distinct")])
    is_conflict = pc.field("id").isin(counts.filter(pc.field("label_count_distinct") > 1)["id"].combine_chunks())
    if not len(conflicts := rows.filter(is_conflict & HAS_LABEL)):
        return rows
    conflicts = conflicts.append_column("name", names.take(conflicts["row"])).sort_by("name")
    sets = conflicts.group_by("id", use_threads=False).aggregate([("name", "list")])["name_list"].to_pylist()
    named = some([" = ".join(names[:5]) for names in sets], _MOST_NAMES_LISTED)
    if len(conflicts) == len(rows.filter(HAS_LABEL)):
        raise InputError(f"every row is identical to one with another label: {named[:500]}")
    notes.append(
        f"Identical rows with different labels, left out of training and scoring: {len(conflicts):,}: {named}."
    )
    return rows.filter(~is_conflict)


def without_unreadable(rows: pa.Table, causes: Mapping[str, str], skip: bool, notes: list[str]) -> pa.Table:
    """Refuse the images that cannot be read or, with `skip`, leave them out and note them."""
    is_unreadable = pc.is_in(rows["pixels_id"], pa.array(causes, pa.string()))
    found = [f"{row['name']} ({causes[row['pixels_id']]})" for row in rows.filter(is_unreadable).to_pylist()]
    if found and not skip:
        raise InputError(
            f"{len(found):,} images cannot be read; replace them, or pass --set skip_unreadable=true "
            f"(all that is computed is kept): {some(found, _MOST_NAMES_LISTED)}"
        )
    if found:
        notes.append(f"Unreadable images skipped: {len(found):,}: {some(found, _MOST_NAMES_LISTED)}.")
    return rows.filter(pc.invert(is_unreadable))


def _note_copies(rows: pa.Table, notes: list[str]) -> None:
    copies = rows.append_column("number", copy_numbers(rows)).filter(pc.field("number").is_valid())
    sets = copies.group_by("number").aggregate([(name, "count_distinct") for name in ("id", "label")])
    if len(sets := sets.filter(pc.field("id_count_distinct") > 1)):
        sizes = sets["id_count_distinct"].to_numpy()
        notes.append(
            f"Rows that are edited copies of one another: {sizes.sum():,}, in {len(sets):,} "
            f"{'sets of up to' if len(sets) > 1 else 'set of'} {sizes.max():,}. "
            "A split of ours keeps each set on one side; --set find_copies=false turns that off."
        )
        if mixed := np.count_nonzero(sets["label_count_distinct"].to_numpy() > 1):
            notes.append(f"Sets of edited copies with different labels, which are kept as labelled: {mixed:,}.")


def _note_overlap(train: pa.Table, test: pa.Table, notes: list[str]) -> None:
    """Count each test row that a given split ties to training, under the closest tie."""
    ties = {
        "id": "that are identical to a training row",
        "copy": "that are edited copies of a training row",
        "unit": "whose group also has training rows",
    }
    for column, tie in ties.items():
        is_tied = pc.is_in(test[column], train[column].drop_null())
        if count := len(test.filter(is_tied)):
            notes.append(f"Test rows {tie}, which flatters the error: {count:,}.")
        test = test.filter(pc.invert(is_tied))


def _design_units(rows: pa.Table, test: pa.Table) -> Array:
    """Return the units, but cut those that only a copy joins across a given split.

    A design keeps a training row out of the pool if it shares a unit with a test row, and the results on a given split
    must not depend on the search.
    """
    is_across = pc.and_(pc.equal(rows["role"], "train"), pc.is_in(rows["unit"], test["unit"]))
    is_cut = pc.and_not(is_across, pc.is_in(rows["given_unit"], test["given_unit"]))
    return np.asarray(2 * rows["unit"].to_numpy() + is_cut.to_numpy())


def _of_known_classes(validation: pa.Table, train: pa.Table, notes: list[str]) -> pa.Table:
    is_known = pc.field("label").isin(train["label"].unique())
    if len(others := validation.filter(~is_known)):
        classes = some(others["label"].unique().to_pylist())
        notes.append(f"Validation rows left out, since training lacks their class ({classes}): {len(others):,}.")
    return validation.filter(is_known)


def _apart_from(pool: pa.Table, scored: pa.Table, notes: list[str]) -> pa.Table:
    """Keep the rows of the pool that share no unit with a scored row."""
    kept = pool.filter(~pc.field("unit").isin(scored["unit"].combine_chunks()))
    if len(kept):
        notes.append(f"Unlabelled rows in the pool: {len(kept):,}.")
    if left_out := len(pool) - len(kept):
        notes.append(
            f"Unlabelled rows left out, since each is a copy of a scored row or in its group, "
            f"and learning from it would flatter the error: {left_out:,}."
        )
    return kept
