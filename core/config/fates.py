"""The [fates] section."""

from afresh.core.config.section import Section


class FatesConfig(Section):
    """How rollouts that die before the verifier sees an answer are treated."""
