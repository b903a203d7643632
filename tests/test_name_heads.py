"""The heads that read class names, on features that are laid out as an image-text model's are."""

import numpy as np
import pytest
from scipy.special import softmax

from libnbl import Auto, InputError, NamedAuto, ZeroShot
from libnbl.curves.active import Chooser
from libnbl.heads.pool import Pool
from libnbl.heads.transform import unit_rows

CLASSES, WIDTH = 10, 64
MEANS = unit_rows(np.random.default_rng(0).normal(size=(CLASSES, WIDTH)))


def images(count, seed, classes=CLASSES):
    random, y = np.random.default_rng(seed), np.arange(count) % classes
    return (0.6 + 3.5 * MEANS[y] + random.normal(size=(count, WIDTH))).astype(np.float32), y


def names(seed=1):
    """Each points roughly at its class. As with CLIP, the logits spread by about 2, and their offsets by over 1."""
    return 18 * (MEANS + 0.07 * np.random.default_rng(seed).normal(size=MEANS.shape))


TEST = images(2000, 1)


def error(head, test=TEST):
    return np.mean(head.predict(test[0]) != test[1])


@pytest.fixture(scope="module")
def pool():
    return Pool.of(images(600, 2)[0])


def mean_cost(vectors_of, pool, count):
    """Give the error with names less that without, over a few draws of labels."""
    draws = [(images(count, 10 + seed), dict(enumerate(vectors_of(seed)))) for seed in range(4)]
    return np.mean([error(NamedAuto(each).fit(*rows, pool)) - error(Auto().fit(*rows, pool)) for rows, each in draws])


def test_the_names_still_apply_where_a_stray_value_has_the_features_rescaled():
    X = 7 * images(600, 2)[0]
    X[0, 0] = 9999
    head = NamedAuto(dict(enumerate(names()))).fit(X, np.full(len(X), -1))
    assert head.transform_.factors is not None
    assert error(head, (7 * TEST[0], TEST[1])) < error(ZeroShot(dict(enumerate(names()))).fit(*TEST))


def test_zero_shot_is_the_softmax_of_the_scaled_cosines_whatever_the_labels():
    X, y = TEST[0][:50], TEST[1][:50]
    head = ZeroShot(dict(zip("abcdefghij", names(), strict=True))).fit(X, y[::-1])
    np.testing.assert_allclose(head.predict_proba(X), softmax(unit_rows(X.copy()) @ names().T, axis=1), atol=1e-5)
    assert "".join(head.classes_) == "abcdefghij"


def test_with_no_labels_the_pool_improves_on_the_names():
    X, vectors = images(600, 2)[0], dict(enumerate(names()))
    assert error(NamedAuto(vectors).fit(X, np.full(len(X), -1))) < error(ZeroShot(vectors).fit(X)) - 0.02


def test_with_no_labels_a_pool_of_few_classes_does_no_harm():
    X, vectors, test = images(600, 2, 2)[0], dict(enumerate(names())), images(1000, 3, 2)
    assert error(NamedAuto(vectors).fit(X, np.full(len(X), -1)), test) < error(ZeroShot(vectors).fit(X), test) + 0.01


def test_good_names_help_and_supply_the_classes_that_have_no_label(pool):
    assert mean_cost(names, pool, 10) < -0.03
    head = NamedAuto(dict(enumerate(names()))).fit(*images(6, 5), pool)
    assert np.mean(head.predict(TEST[0][TEST[1] > 5]) == TEST[1][TEST[1] > 5]) > 0.7


USELESS = {
    "shuffled": lambda seed: np.random.default_rng(seed).permutation(names()),
    "unrelated": lambda seed: 3 * np.random.default_rng(seed + 50).normal(size=MEANS.shape),
    "nearly alike": lambda seed: 1 + 0.3 * np.random.default_rng(seed + 50).normal(size=MEANS.shape),
    "identical": lambda seed: np.ones(MEANS.shape),
}


@pytest.mark.parametrize("count", [10, 20, 100])
@pytest.mark.parametrize("kind", USELESS)
def test_names_that_carry_nothing_cost_at_most_a_point(kind, count, pool):
    assert mean_cost(USELESS[kind], pool, count) <= 0.01


@pytest.mark.parametrize("count", [10, 20, 100])
def test_a_pool_that_lacks_most_classes_costs_at_most_a_point(count):
    assert mean_cost(names, Pool.of(images(600, 2, 2)[0], images(count, 10)[0]), count) <= 0.01


def test_flat_names_are_left_out_even_if_they_happen_to_fit(pool):
    assert NamedAuto(dict(enumerate(names() / 10))).fit(*images(100, 5), pool).names_share_ == 0


def test_two_swapped_names_are_switched_off_by_one_label_each():
    (X, y), others = images(2, 3, 2), images(200, 4, 2)[0]
    right, swapped = (
        NamedAuto(dict(zip(order, names(), strict=False))).fit(X, y, others) for order in ((0, 1), (1, 0))
    )
    assert swapped.names_share_ == 0 < right.names_share_
    np.testing.assert_allclose(swapped.predict_proba(others), Auto().fit(X, y, others).predict_proba(others))


def test_class_weights_shift_the_answers(pool):
    vectors, rows = dict(enumerate(names())), images(30, 5)
    plain, weighted = (NamedAuto(vectors, class_weight=each).fit(*rows, pool) for each in (None, {0: 20}))
    assert np.sum(weighted.predict(TEST[0]) == 0) > np.sum(plain.predict(TEST[0]) == 0)


def test_the_chooser_guesses_from_the_names_before_any_label():
    X, y = images(300, 2)
    labels, chooser = np.array(list("abcdefghij"))[y], Chooser(X)
    vectors = dict(zip("abcdefghij", names(), strict=True))
    first = chooser.next_batch([], [], 20, class_vectors=vectors)
    second = chooser.next_batch(first.rows[:1], labels[first.rows[:1]], 20, class_vectors=vectors)
    assert all(np.mean(batch.guesses == labels[batch.rows]) > 0.4 for batch in (first, second))


@pytest.mark.parametrize(
    ("vectors", "message"),
    [(None, "needs their vectors"), ({0: [1], 1: [2]}, "must have 64 finite"), ({0: MEANS[0], 2: MEANS[2]}, "for 1")],
)
def test_wrong_vectors_are_refused(vectors, message):
    with pytest.raises(InputError, match=message):
        NamedAuto(vectors).fit(*images(4, 0, 2))
