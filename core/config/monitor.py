"""The [monitor] section."""

from typing import Annotated

from pydantic import Field

from afresh.core.config.section import Section


class MonitorConfig(Section):
    host: str = "127.0.0.1"
    """The address that the run's status is served on."""
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """Its port. 0: a free one."""
