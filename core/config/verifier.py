"""The [verifier] section."""

from pydantic import PositiveFloat, PositiveInt

from afresh.core.config.section import Section


class VerifierConfig(Section):
    name: str = "math"
    """The verifier for rows that name none."""
    workers: PositiveInt = 1
    """Worker processes in each pool."""
    timeout: PositiveFloat = 10.0
    """Seconds that one check may take."""
