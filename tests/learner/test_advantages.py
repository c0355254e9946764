import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afresh.learner.advantages import anchored


def advantages(group, stale=()):
    return anchored(group, group, (sum(group) + sum(stale)) / (len(group) + len(stale)))


@pytest.mark.parametrize(
    ("group", "stale", "expected"),
    [
        ([1, 0, 0, 0], [], [0.75, -0.25, -0.25, -0.25]),
        ([1, 0, 0, 0], [0] * 12, [0.9375, -0.3125, -0.3125, -0.3125]),
        ([1, 1, 0, 0], [0] * 4, [0.75, 0.75, -0.75, -0.75]),
        ([1, 0.5, 0.5, 0], [0] * 12, [0.875, -0.125, -0.125, -0.625]),
        ([1, 0, 0, 0], [1, 1, 1, 0], [0.75, -0.25, -0.25, -0.25]),
        ([1, 1, 1, 0.99], [0] * 12, [0.01, 0.01, 0.01, -0.03]),
    ],
)
def test_the_table(group, stale, expected):
    assert advantages(group, stale) == pytest.approx(expected)


def test_equal_rewards_give_exactly_no_signal():
    assert advantages([0.1] * 7) == advantages([0.1] * 7, [0] * 5) == [0.0] * 7


def test_binary_rewards_match_the_rule_that_multiplies_negatives():
    rng = random.Random(0)
    for _ in range(2000):
        right, wrong, stale = rng.randint(1, 8), rng.randint(1, 20), rng.randint(0, 60)
        baseline = right / (right + wrong + stale)
        expected = [1 - baseline] * right + [-baseline * (wrong + stale) / wrong] * wrong
        assert advantages([1] * right + [0] * wrong, [0] * stale) == pytest.approx(expected)


@given(st.lists(st.floats(0, 1), min_size=2, max_size=30), st.lists(st.floats(0, 1), max_size=30))
def test_a_group_sums_to_zero_and_keeps_its_order(group, stale):
    found = advantages(group, stale)
    assert sum(found) == pytest.approx(0, abs=1e-9)
    ordered = [advantage for _, advantage in sorted(zip(group, found, strict=True))]
    assert all(low <= high + 1e-12 for low, high in pairwise(ordered))


def test_positives_are_chosen_by_score_and_not_by_shaped_reward():
    assert anchored([1, 1, 0, 0], [1.0, 0.8, 0.2, 0.0], chain_mean=0.25) == pytest.approx([0.75, 0.55, -0.55, -0.75])
