import gc
import json
import os
from pathlib import Path

import jax
import pytest

from tests import shapes

gc.set_threshold(200_000, 20, 100)  # As the command line does. It saves a tenth of the time.
shapes.install()
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_collection_modifyitems(items):
    """The slow files go first, so that no worker is left alone with one at the end."""
    slow = ("test_docs.py", "test_train.py", "test_mpc.py", "test_long_runs.py", "test_riccati.py")
    items.sort(key=lambda item: item.path.name not in slow)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Each compiled program holds memory maps, and XLA crashes at Linux's limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 25_000:
        jax.clear_caches()
        gc.collect()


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
