"""The [eval] section."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from afresh.core.config.section import Section
from afresh.core.config.training import RolloutConfig, TopP


class Resolved(NamedTuple):
    """How one set is sampled."""

    samples: int
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int


class _Sampled(Section):
    max_tokens: PositiveInt | None = None
    """The longest completion. Default: as in training."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy, which takes one sample of each problem. Default: as in training."""
    top_p: TopP | None = None
    """Default: as in training."""
    top_k: NonNegativeInt | None = None
    """Default: as in training."""


class SetConfig(_Sampled):
    samples: PositiveInt | None = None
    """Completions for each problem of this set."""


class EvalConfig(_Sampled):
    every: NonNegativeInt | None = None
    """Evaluate every so many steps. Default: at the start and the end only. 0: never."""
    samples: PositiveInt = 4
    """Completions for each held-out problem."""
    sets: dict[str, SetConfig] = {}
    """Sampling settings for single sets, by their names in `data.eval`. They go before those above."""

    def samples_of(self, name: str) -> int:
        own = self.sets.get(name, SetConfig())
        temperature = self.temperature if own.temperature is None else own.temperature
        return 1 if temperature == 0 else own.samples or self.samples

    def sampling(self, name: str, rollout: RolloutConfig) -> Resolved:
        """The set's own settings, else this section's, else training's."""
        layers = (self.sets.get(name, SetConfig()), self, rollout)
        values = (
            next(value for layer in layers if (value := getattr(layer, key)) is not None)
            for key in Resolved._fields[1:]
        )
        return Resolved(self.samples_of(name), *values)

    def longest_completion(self, rollout: RolloutConfig) -> int:
        """In training or in any evaluation."""
        asked = [each.max_tokens or 0 for each in (self, *self.sets.values())] if self.every != 0 else []
        return max([rollout.max_tokens, *asked])

    def unknown_set(self, names: Iterable[str]) -> str | None:
        """A set that has settings here, but is not among `names`."""
        return min(self.sets.keys() - set(names), default=None)
