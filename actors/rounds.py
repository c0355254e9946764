"""One leased round: what to ask the engine, and the completions scored."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from afresh.actors import fates
from afresh.actors.engine import Engine, Request, Sampling
from afresh.core.chains import Chain, Rollout, seed_of
from afresh.core.job import Job
from afresh.core.records import Completion, Problem, Verdict, ints


class Grader(Protocol):
    async def grade_round(self, problem: Problem, texts: list[str]) -> list[Verdict]: ...


class Rounds:
    def __init__(self, job: Job, engine: Engine, grader: Grader, text: Callable[[Sequence[int]], str]) -> None:
        self._config, self._engine, self._grader, self._text = job.config, engine, grader, text
        rollout, loops = job.config.rollout, job.config.fates
        self._sampling = Sampling(
            rollout.max_tokens,
            rollout.temperature,
            rollout.top_p,
            rollout.top_k,
            tuple(rollout.stop),
            job.stop_ids,
            loops.loop_repeats if loops.cut_loops else 0,
        )

    async def sample(self, chain: Chain) -> list[Completion]:
        count = chain.evaluation.samples if chain.evaluation else self._config.buffer.samples
        sampling = self._evaluating(chain.evaluation.name) if chain.evaluation else self._sampling
        seed = seed_of(self._config.run.seed, chain.id, chain.rounds, chain.strikes)
        return await self._engine.sample(Request(ints(chain.prompt.ids).tolist(), count, sampling, seed))

    async def score(self, chain: Chain, sampled: Sequence[Completion]) -> tuple[list[Completion], list[Rollout]]:
        """The completions that count, with their scores and final rewards, and a report of all."""
        lead, replies = chain.prompt.lead, [self._reply(each) for each in sampled]
        verdicts = await self._grader.grade_round(chain.prompt.problem, [lead + reply for reply in replies])
        rollouts = [self._rollout(lead, *each) for each in zip(sampled, replies, verdicts, strict=True)]
        if chain.evaluation:
            rollouts = [fates.rewarded(each, each.verdict.score) for each in rollouts]
        else:
            rollouts = fates.treated(rollouts, self._config.fates, lead, self._levels(chain, verdicts))
        completions = [
            replace(each, score=rollout.verdict.score, reward=rollout.verdict.reward)
            for each, rollout in zip(sampled, rollouts, strict=True)
            if rollout.counts
        ]
        return completions, rollouts

    def _evaluating(self, name: str) -> Sampling:
        """Loops run on, so that the figures do not depend on the fates' settings."""
        _, max_tokens, temperature, top_p, top_k = self._config.eval.sampling(name, self._config.rollout)
        return dataclasses.replace(
            self._sampling, max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, loop_repeats=0
        )

    def _rollout(self, lead: str, completion: Completion, reply: str, verdict: Verdict) -> Rollout:
        fate = fates.fate_of(completion, reply, verdict, self._config.fates, self._sampling.stop_ids)
        versions = completion.oldest_version, int(ints(completion.versions)[-1])
        return Rollout(lead + reply, completion.length, completion.finish, *versions, verdict, fate)

    def _levels(self, chain: Chain, verdicts: Sequence[Verdict]) -> list[float]:
        """The scores of the chain's earlier rounds and, with credit for each test, all that later ones can have."""
        tests = (
            max(len(each.details.get("tests", ())) for each in verdicts) if self._config.verifier.partial_credit else 0
        )
        return [*(held.score for held in chain.held), *(passed / tests for passed in range(tests))]

    def _reply(self, completion: Completion) -> str:
        """Up to the end of the first stop string, whose last token may run on."""
        text = self._text(ints(completion.ids).tolist())
        ends = [text.index(stop) + len(stop) for stop in self._sampling.stop if stop in text]
        return text[: min(ends, default=len(text))]
