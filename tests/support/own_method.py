"""A method from a user's own file, with every hook."""

from dataclasses import replace
from functools import partial

import afresh


def only(logits, generated, tokens):
    """From the second token on, only these."""
    allowed = logits.new_full(logits.shape, float("-inf"))
    allowed[:, tokens] = 0
    return allowed.where(generated[:, None] > 0, logits)


class Doubling(afresh.Method):
    def __init__(self, config, tokens):
        super().__init__(config)
        self.tokens = tokens

    def open(self, problem):
        return {"count": 2}

    def plan(self, chain, draws):
        return [afresh.Draw(chain.notes["count"], sampler=partial(only, tokens=self.tokens), tags={"own": 1})]

    async def judge(self, chain, rollouts, decision, tools):
        return replace(decision, notes={"count": min(8, 2 * chain.notes["count"])})

    def loss(self, group, logprobs, start_logprobs):
        return 1e-3 * (logprobs - start_logprobs).square().mean()

    def report(self, rounds, memory):
        memory["steps"] = memory.get("steps", 0) + 1
        return {"own_steps": memory["steps"]}
