"""The [eval] section."""

from pydantic import NonNegativeInt, PositiveInt

from afresh.core.config.section import Section


class EvalConfig(Section):
    every: NonNegativeInt | None = None
    """Evaluate every so many steps. Default: at the start and the end only. 0: never."""
    samples: PositiveInt = 4
    """Completions for each held-out problem."""
