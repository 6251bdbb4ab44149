import re
import shutil
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
HEATERS = "tclab_two_heaters.txt"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if HEATERS in page.read_text():
        shutil.copy(request.getfixturevalue("reference_folder") / "logs" / HEATERS, tmp_path)
    with jax.numpy_rank_promotion("allow"):
        exec(compile("\n".join(examples(page)), page.name, "exec"), {"__name__": "example"})


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
