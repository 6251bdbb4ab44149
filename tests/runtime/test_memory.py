import os
import resource

import pytest

import dcontrol as dc
from dcontrol.runtime import checks, memory

PHYSICAL = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files", "expected"),
    [
        ("0::/", "/", V2, {"memory.max": "5000\n"}, 5000),
        ("0::/a/b", "/", V2, {"a/memory.max": "3000", "a/b/memory.max": "max\n"}, 3000),
        ("0::/a/b", "/", V2, {"a/memory.max": "max", "c/memory.max": "10"}, PHYSICAL),
        ("4:memory:/a/b\n0::/", "/", V1, {"a/b/memory.limit_in_bytes": "7000"}, 7000),
        ("4:memory:/a", "/", V1, {"a/memory.limit_in_bytes": str(2**63 - 4096)}, PHYSICAL),
        ("4:memory:/docker/x", "/docker/x", V1, {"memory.limit_in_bytes": "2000"}, 2000),
        ("4:memory:/p/x", "/p/x", V1, {"memory.stat": "rss 1\nhierarchical_memory_limit 90"}, 90),
    ],
)
def test_the_limit_of_a_control_group(tmp_path, membership, root, kind, files, expected):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path}/fs rw shared:1 - {kind}\n")
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(text)
    assert memory.limit(tmp_path) == expected


def test_a_limit_on_addresses_refuses_what_the_machine_would_hold(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2 * 10**8, -1))
    checks.fits(2e7, "This", "")
    with pytest.raises(dc.InputError, match=r"about 0\.24 GB, and this process may use 0\.2 GB"):
        checks.fits(3e7, "This", "")
