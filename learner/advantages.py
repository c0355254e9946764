"""Positive-anchored advantages."""

from collections.abc import Sequence
from math import fsum


def anchored(scores: Sequence[float], rewards: Sequence[float], chain_mean: float) -> list[float]:
    """Advantages of a group whose whole chain, stale completions included, has this mean reward.

    The positives, those with the top score, keep their distance from the chain's baseline: a rare success stays
    as large as it is rare. The rest share the one shift that makes the group sum to zero.
    """
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean = fsum(rewards) / len(rewards)
    top = max(scores)
    rest = sum(score < top for score in scores)
    baseline = min(max(chain_mean, min(rewards)), mean) if rest else mean
    shift = (mean - baseline) * len(rewards) / rest if rest else 0.0
    return [reward - baseline - (shift if score < top else 0.0) for score, reward in zip(scores, rewards, strict=True)]
