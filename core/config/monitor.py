"""The [monitor] section."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from afresh.core.config.section import Section

AlarmName = Literal[
    "all_wrong",
    "all_right",
    "ended_early",
    "dead",
    "falsely_accepted",
    "falsely_rejected",
    "no_signal",
    "saturation",
    "mei",
    "slow_rounds",
    "disagreement",
    "stale_tokens",
    "learner_idle",
    "actors_idle",
]


class MonitorConfig(Section):
    dashboard: bool = True
    """Serve the dashboard and Prometheus's `/metrics`."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address that they are served on. Any but loopback needs a token in `AFRESH_DASHBOARD_TOKEN`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """Their port. 0: a free one."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Where else each step's metrics go: `tensorboard`, `wandb`."""
    limits: dict[AlarmName, float] = {}
    """Alarms' limits, in place of the defaults."""
    stop_on: list[AlarmName] = []
    """Alarms that stop the run, with a checkpoint."""

    @field_validator("trackers", "stop_on", mode="before")
    @classmethod
    def _one_or_many(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names
