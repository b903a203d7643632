"""The holdout that libnbl makes, with and without groups."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import split_by_class

from libnbl.hashing import digest_values


def grouped_rows(sizes, classes, seed):
    """Each group has its own mixture of unequal classes."""
    random = np.random.default_rng(seed)
    units = [digest_values(seed, number) for number, size in enumerate(sizes) for _ in range(size)]
    mixtures = random.dirichlet(3 / np.arange(1, classes + 1), len(sizes))
    labels = [
        str(k) for size, mixture in zip(sizes, mixtures, strict=True) for k in random.choice(classes, size, p=mixture)
    ]
    return units, labels


def test_without_groups_the_first_fifth_of_each_class_by_content_is_held_out():
    ids, labels = grouped_rows([1] * 333, 7, seed=0)
    expected = set()
    for label in set(labels):
        members = sorted(each for each, its in zip(ids, labels, strict=True) if its == label)
        expected |= set(members[: max(1, round(len(members) / 5))])
    assert split_by_class(ids, labels, {}) == [each in expected for each in ids]


@pytest.mark.parametrize("seed", range(10))
def test_no_group_swamps_the_test_rows_and_the_classes_keep_their_shares(seed):
    units, labels = grouped_rows([1 + 250 // rank for rank in range(1, 300)], 8, seed)
    is_test = np.array(split_by_class(units, labels, {}, set(units)))
    assert is_test.mean() == pytest.approx(0.2, abs=0.02)
    assert max(Counter(np.array(units)[is_test]).values()) <= 0.11 * is_test.sum()
    for label in set(labels):
        assert is_test[np.array(labels) == label].mean() == pytest.approx(0.2, abs=0.04)


def test_grouped_and_single_rows_are_both_held_out_in_proportion():
    units, labels = grouped_rows([4] * 100 + [1] * 400, 3, seed=0)
    is_test = np.array(split_by_class(units, labels, {}, set(units[:400])))
    assert [is_test[:400].mean(), is_test[400:].mean()] == pytest.approx([0.2, 0.2], abs=0.02)


def test_with_only_large_groups_each_class_gives_its_smallest():
    sizes = {("a", "x"): 50, ("b", "x"): 45, ("c", "y"): 40, ("d", "y"): 60, ("e", "z"): 30}
    units, labels = zip(*Counter(sizes).elements(), strict=True)
    is_test = split_by_class(units, labels, {}, set(units))
    assert {unit for unit, side in zip(units, is_test, strict=True) if side} == {"b", "c"}


@given(
    rows=st.lists(st.tuples(st.sampled_from("abcdefghijklmnop"), st.sampled_from("xyz")), min_size=1, max_size=80),
    earlier=st.dictionaries(st.sampled_from("abcdefgh"), st.booleans()),
)
def test_groups_stay_whole_every_class_trains_and_a_second_run_changes_nothing(rows, earlier):
    units, labels = zip(*rows, strict=True)
    is_test = split_by_class(units, labels, earlier, set(units))
    sides = dict(zip(units, is_test, strict=True))
    assert is_test == [sides[unit] for unit in units]
    assert {label for unit, label in rows if not sides[unit]} == set(labels)
    assert not any(sides.get(unit) for unit, side in earlier.items() if not side)
    assert split_by_class(units, labels, sides, set(units)) == is_test
