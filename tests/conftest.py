import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.models import save_model

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets, which are not part of the repository."""
    folder = os.environ.get("AFRESH_TEST_DATA")
    if not folder:
        pytest.skip("AFRESH_TEST_DATA is not set")
    return Path(folder)
