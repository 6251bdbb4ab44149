import os
import subprocess
import sys
import zlib

from dcontrol.cli.cache import MOST_BYTES

COMMAND = """
import jax, numpy as np
from dcontrol.cli.cache import keep_compiled_code

keep_compiled_code()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
twice = jax.jit(lambda x: 2 * x)
assert sum(np.asarray(twice(np.ones(size))).sum() for size in range(1, 5)) == 20
assert float(jax.numpy.negative(1.0)) == -1
print(sum(hits))
"""


def hits(home, **more):
    """Runs a command, which must not warn. Gives how many programs it found in the cache."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMPILATION")}
    environment |= {"XDG_CACHE_HOME": str(home), **more}
    done = subprocess.run([sys.executable, "-c", COMMAND], env=environment, capture_output=True)
    assert done.returncode == 0 and b"Warning" not in done.stderr, done.stderr.decode()
    return int(done.stdout)


def test_damaged_entries_are_replaced_at_once(tmp_path):
    assert hits(tmp_path) == 0
    cut, empty, garbage, _ = tmp_path.glob("dcontrol/*lambda*")
    (foreign,) = tmp_path.glob("dcontrol/*negative*")
    cut.write_bytes(cut.read_bytes()[:100])
    empty.write_bytes(b"")
    garbage.write_bytes(b"garbage")
    foreign.write_bytes(zlib.compress(b"whole, but no program"))
    assert hits(tmp_path) <= 1
    assert hits(tmp_path) == 5


def test_the_least_recently_used_go_when_it_is_full(tmp_path):
    (folder := tmp_path / "dcontrol").mkdir()
    for age in range(4):
        with (folder / f"old{age}-cache").open("wb") as file:
            file.truncate(MOST_BYTES * 2 // 5)
        os.utime(file.name, (1e9 - age, 1e9 - age))
    hits(tmp_path)
    assert sorted(path.name for path in folder.glob("old*")) == ["old0-cache", "old1-cache"]
    assert hits(tmp_path, JAX_COMPILATION_CACHE_MAX_SIZE="10") == 0
    assert not list(folder.iterdir())


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "dcontrol").touch()
    assert hits(tmp_path) == 0
