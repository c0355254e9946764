"""One leased round: what to ask the engine, and the completions scored."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from afresh.actors.engine import Engine, Request, Sampling
from afresh.core.chains import Chain, Rollout, seed_of
from afresh.core.job import Job
from afresh.core.records import Completion, Problem, Verdict, ints


class Grader(Protocol):
    async def grade_round(self, problem: Problem, texts: list[str]) -> list[Verdict]: ...


class Rounds:
    def __init__(self, job: Job, engine: Engine, grader: Grader, text: Callable[[Sequence[int]], str]) -> None:
        self._config, self._engine, self._grader, self._text = job.config, engine, grader, text
        rollout = job.config.rollout
        self._sampling = Sampling(
            rollout.max_tokens, rollout.temperature, rollout.top_p, rollout.top_k, tuple(rollout.stop), job.stop_ids
        )

    async def sample(self, chain: Chain) -> list[Completion]:
        count = chain.evaluation.samples if chain.evaluation else self._config.buffer.samples
        seed = seed_of(self._config.run.seed, chain.id, chain.rounds, chain.strikes)
        return await self._engine.sample(Request(ints(chain.prompt.ids).tolist(), count, self._sampling, seed))

    async def score(self, chain: Chain, sampled: Sequence[Completion]) -> tuple[list[Completion], list[Rollout]]:
        """The completions that count, with their scores, and a report of all."""
        texts = [chain.prompt.lead + self._reply(each) for each in sampled]
        verdicts = await self._grader.grade_round(chain.prompt.problem, texts)
        completions, rollouts = [], []
        for each, text, verdict in zip(sampled, texts, verdicts, strict=True):
            newest = int(ints(each.versions)[-1])
            rollouts.append(Rollout(text, each.length, each.finish, each.oldest_version, newest, verdict))
            if verdict.error is None:
                completions.append(replace(each, score=verdict.score, reward=verdict.reward))
        return completions, rollouts

    def _reply(self, completion: Completion) -> str:
        """Up to the end of the first stop string, whose last token may run on."""
        text = self._text(ints(completion.ids).tolist())
        ends = [text.index(stop) + len(stop) for stop in self._sampling.stop if stop in text]
        return text[: min(ends, default=len(text))]
