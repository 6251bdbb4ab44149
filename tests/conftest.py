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
def reference_folder():
    folder = os.environ.get("DCONTROL_REFERENCE_DATA")
    if not folder:
        pytest.skip("DCONTROL_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def reference_data(reference_folder):
    return lambda name: json.loads((reference_folder / name).read_text())
