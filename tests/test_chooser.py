"""Choosing the rows to label."""

import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import make_blobs

from libnbl.curves.active import Chooser
from libnbl.curves.herding import herd, kernel
from libnbl.heads.transform import unit_rows


@pytest.fixture(scope="module")
def blobs():
    X, y = make_blobs([200, 100, 50, 20, 10, 10], 40, cluster_std=6, random_state=0)
    return X, np.array(list("abcdef"))[y], Chooser(X)


def label(chooser, y, counts, **options):
    rows, is_random = np.zeros(0, int), np.zeros(0, bool)
    for count in counts:
        batch = chooser.next_batch(rows, y[rows], count, **options)
        rows, is_random = np.append(rows, batch.rows), np.append(is_random, batch.is_random)
    return rows, is_random


def test_lazy_herding_picks_what_the_plain_greedy_rule_does():
    random = np.random.default_rng(0)
    points, weights = unit_rows(random.normal(size=(150, 5))), random.random(150)
    similarities, taken = kernel(points, points), [0, 1]
    for _ in range(30):
        taken.append(np.argmax(np.maximum(similarities - similarities[taken].max(axis=0), 0) @ weights))
    assert herd(points, weights, points[:2], points, 30).tolist() == taken[2:]


def test_the_first_batch_finds_even_the_rare_classes(blobs):
    _, y, chooser = blobs
    batch = chooser.next_batch([], [], 12)
    assert set(y[batch.rows]) == set(y)
    assert batch.is_random.sum() == 3
    assert batch.guesses is None


def test_guesses_are_labels_and_mostly_right(blobs):
    _, y, chooser = blobs
    rows, _ = label(chooser, y, [20])
    batch = chooser.next_batch(rows, y[rows], 40)
    assert np.mean(batch.guesses == y[batch.rows]) > 0.8
    assert chooser.next_batch(rows[::-1], y[rows[::-1]], 40).rows.tolist() == batch.rows.tolist()


def test_every_row_comes_once_and_no_excluded_row_ever(blobs):
    _, y, chooser = blobs
    rows, _ = label(chooser, y, [1, 1, 1, 200, 300, 5], excluded=np.arange(10))
    assert sorted(rows) == list(range(10, len(y)))


def test_the_random_picks_do_not_depend_on_the_features_or_labels(blobs):
    X, y, chooser = blobs
    rows, is_random = label(chooser, y, [40] * 4, seed=3)
    others, others_random = label(Chooser(X[::-1] ** 2), np.roll(y, 7), [80] * 2, seed=3)
    assert rows[is_random].tolist() == others[others_random].tolist()
    assert is_random.sum() == 40


def test_every_row_is_as_likely_to_be_picked_at_random():
    chooser = Chooser(np.random.default_rng(0).normal(size=(40, 3)))
    batches = [chooser.next_batch([], [], 16, seed=seed) for seed in range(500)]
    counts = np.bincount(np.concatenate([batch.rows[batch.is_random] for batch in batches]), minlength=40)
    assert np.sum((counts - counts.mean()) ** 2 / counts.mean()) < 72  # Chi-square with 39 degrees, at 0.1 %.


@pytest.mark.parametrize("rows", [1, 2, 9])
def test_a_few_identical_rows(rows):
    assert sorted(label(Chooser(np.ones((rows, 4))), np.arange(rows) % 2, [4, 4, 4])[0]) == list(range(rows))


def test_a_million_rows_take_little_memory(monkeypatch):
    monkeypatch.setattr("libnbl.curves.active._MOST_POOL_ROWS", 4000)
    X = np.random.default_rng(0).normal(size=(1_000_000, 4)).astype(np.float32)
    tracemalloc.start()
    rows, _ = label(Chooser(X), X[:, 0] > 0, [12, 12])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(rows)) == 24
    assert peak < 150e6
