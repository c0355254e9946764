"""Checks a run's verifiers before any model loads."""

from collections.abc import Iterable

from afresh.core.config.verifier import VerifierConfig
from afresh.verifiers.names import check_name


def prepare(config: VerifierConfig, names: Iterable[str | None]) -> VerifierConfig:
    for name in {config.name, *filter(None, names)}:
        check_name(name)
    return config
