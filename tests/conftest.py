import json
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("DCONTROL_REFERENCE_DATA")
    if not folder:
        pytest.skip("DCONTROL_REFERENCE_DATA is not set")
    return lambda name: json.loads((Path(folder) / name).read_text())
