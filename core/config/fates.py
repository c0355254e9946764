"""The [fates] section."""

import re
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from afresh.core.config.section import Section


class Treatment(Section):
    """What is done with the rollouts of one fate. By default they are graded as they stand."""

    penalty: float = 0.0
    """Taken from the reward. 0.1 is usual: a large one inflates the survivors' advantages."""
    drop: bool = False
    """Leave them out of the rule, the baseline and the loss."""
    dead_over: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Do either only when more than this share of the round is dead."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.penalty < 0:
            raise ValueError(f"penalty is taken from the reward, so write {-self.penalty:g}")
        if self.penalty and self.drop:
            raise ValueError("set penalty or drop, not both: a dropped rollout has no reward")
        if self.dead_over and not (self.penalty or self.drop):
            raise ValueError("dead_over needs a penalty or drop")
        return self


class FatesConfig(Section):
    """How rollouts that die before the verifier sees an answer are treated, and the optional shaping."""

    ended_early: Treatment = Treatment()
    """It stopped by itself under `min_tokens`."""
    truncated: Treatment = Treatment()
    """It reached `rollout.max_tokens` with no answer."""
    repetitive: Treatment = Treatment()
    """It fell into a loop and gave no answer."""
    no_answer: Treatment = Treatment()
    """It stopped with nothing to extract, or refused."""
    min_tokens: NonNegativeInt = 1
    """The fewest tokens, not counting the end token, of a completion that has not ended early."""
    loop_repeats: Annotated[int, Field(ge=2)] = 6
    """A loop is the same 8 to 64 tokens this many times in a row."""
    cut_loops: bool = False
    """End a completion as soon as it loops."""
    min_steps: NonNegativeInt = 0
    """An answer with fewer reasoning steps (distinct lines or sentences) is a bare guess."""
    guess_penalty: Annotated[float, Field(ge=0)] = 0.3
    """Taken from the reward of a bare guess."""
    format: str | None = None
    """A regular expression. A reply in which it is found gets `format_bonus`."""
    format_bonus: Annotated[float, Field(ge=0)] = 0.1
    """Added to the reward of a reply in the format."""

    @field_validator("format")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern

    def treatment(self, fate: str) -> Treatment:
        found = getattr(self, fate, None)
        return found if isinstance(found, Treatment) else Treatment()
