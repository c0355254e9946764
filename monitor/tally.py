"""Figures over rounds, and the lines of `metrics.jsonl` and `groups.jsonl`."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from afresh.core.chains import Chain, Outcome, Round
from afresh.core.records import Group


def kind_of(scores: Sequence[float]) -> str:
    if len(scores) < 2:
        return "unscorable"
    if min(scores) < max(scores):
        return "mixed"
    return "all_right" if scores[0] == 1 else "all_wrong"


class Tally:
    """Of the rounds since the last step."""

    def __init__(self) -> None:
        self._kinds: Counter[str] = Counter()
        self._first_rewards: list[float] = []
        self._lengths: list[int] = []

    def add(self, round: Round) -> None:
        self._kinds[kind_of(round.scores)] += 1
        self._lengths += [each.tokens for each in round.rollouts]
        if round.number == 1:
            self._first_rewards += [each.verdict.reward for each in round.rollouts if each.verdict.error is None]

    def figures(self) -> dict[str, Any]:
        rounds = self._kinds.total()
        return {
            "rounds": rounds,
            # Trained groups are a biased sample, and so are retries.
            "reward": fmean(self._first_rewards) if self._first_rewards else None,
            **{kind: self._kinds[kind] / rounds if rounds else None for kind in ("all_wrong", "mixed", "all_right")},
            "length": fmean(self._lengths) if self._lengths else None,
        }


class DrySpell:
    """The rounds since the last one that gave the learner anything."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kinds: Counter[str] = Counter()

    def add(self, round: Round) -> None:
        if round.outcome is Outcome.READY:
            self._kinds.clear()
        else:
            self._kinds[kind_of(round.scores)] += 1

    @property
    def too_long(self) -> bool:
        return self._kinds.total() >= self._limit

    def explain(self) -> str:
        kinds = self._kinds
        advice = {
            "all_right": "The problems are too easy for this model: use harder ones.",
            "unscorable": "The verifier fails: see the errors in rollouts/.",
        }.get(
            max(kinds, key=kinds.__getitem__, default=""),
            "The problems are too hard, or the verifier finds no answer: read rollouts/, and check rollout.max_tokens.",
        )
        return (
            f"No signal in the last {kinds.total()} rounds: {kinds['all_right']} were all right, {kinds['all_wrong']} "
            f"all wrong and {kinds['unscorable']} unscorable. {advice}"
        )


def batch_figures(chains: Sequence[Chain], version: int) -> dict[str, Any]:
    held = [each for chain in chains for each in chain.held]
    return {
        "groups": len(chains),
        "completions": len(held),
        "age": fmean(version - each.oldest_version for each in held),
        "max_age": max(version - each.oldest_version for each in held),
        "sampling_age": fmean(each.submitted_version - each.oldest_version for each in held),
        "queue_age": fmean(version - each.submitted_version for each in held),
    }


def group_line(group: Group, advantages: Sequence[float], version: int) -> dict[str, Any]:
    return {
        "version": version,
        "chain": group.chain,
        "problem": group.prompt.problem.id,
        "chain_samples": group.chain_samples,
        "chain_reward_sum": group.chain_reward_sum,
        "completions": [
            {
                "score": each.score,
                "reward": each.reward,
                "oldest_version": each.oldest_version,
                "advantage": advantage,
                "tokens": each.length,
            }
            for each, advantage in zip(group.completions, advantages, strict=True)
        ],
    }
