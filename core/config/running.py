"""The sections that say where a run lives."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from afresh.core.config.section import Section


class RunConfig(Section):
    dir: Annotated[str, Field(min_length=1)] = "runs/default"
    """The run folder. The same folder resumes."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the order of problems, the NGU coin, sampling and LoRA's first weights."""
    checkpoint_every: NonNegativeInt = 50
    """Steps between checkpoints. 0: only at the start, at evaluations and at the end."""
    keep_checkpoints: PositiveInt = 2
    """The newest checkpoints to keep. The best by evaluation is kept too."""
    mirror: str | None = None
    """An fsspec URL that holds a copy of the run folder, from which the run can resume."""
    rollout_log_megabytes: NonNegativeInt = 256
    """The cap on `rollouts/`. The oldest files go first."""


class ClusterConfig(Section):
    address: str | None = None
    """A Ray cluster's address, or `auto`. Default: that of `ray job submit`, else a Ray of the run's own."""
    max_restarts: NonNegativeInt = 5
    """Failures in a row, with no progress between them, that an actor or the learner is restarted after."""
    start_seconds: PositiveFloat = 1800.0
    """How long a worker may wait for resources and load its model, or Redis may be away."""
