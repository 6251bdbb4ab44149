"""Write a policy as C source files."""

import hashlib
import os
import re
from pathlib import Path

import jax
import jinja2
import numpy as np

from ..compiler.backends.c.expressions import literal
from ..errors import InputError
from ..io.atomic import write_together
from ..model.plant import Plant
from ..model.user_policy import PolicyLike, adopted
from .interface import Exported
from .program import program
from .self_test import RUNS, STEPS, recorded


def _comment(text: str) -> str:
    """A user's text, with all that could end a comment or continue a line spelled out."""
    return re.sub(r"[^A-Za-z0-9 _.,:;()\[\]<>=+%$'\"-]", lambda c: f"<U+{ord(c[0]):04X}>", text)


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dcontrol.export"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "comment": _comment,
        "single": lambda v: literal(v, np.dtype("float32")),
    }
    return environment


def _signed(text: bytes) -> bytes:
    digest = hashlib.sha256(text).hexdigest()[:16]
    return f"/* Written by dcontrol. Checksum of the rest: {digest} */\n".encode() + text


def _is_ours(path: Path) -> bool:
    """Whether the file is as an export left it, but for the ends of its lines."""
    text = path.read_bytes().replace(b"\r\n", b"\n")
    return text == _signed(text.partition(b"\n")[2])


def export_c(
    policy: PolicyLike,
    folder: str | os.PathLike,
    *,
    name: str = "controller",
    plant: Plant | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write `name.h`, `name.c` and the self-test `name_test.c`: C99 in float32, with no heap.

    Args:
        plant: gives the sizes, names, limits and sample time, for a policy that lacks them.
        overwrite: also replace files that have been edited since an export wrote them.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"`name` must be a C identifier that starts with a letter, not {name!r}.")
    policy = adopted(policy)
    if obstacle := policy.export_obstacle():
        raise InputError(obstacle)
    with jax.enable_x64(False):
        exported = Exported.of(policy, plant)
    code = program(exported)
    bodies = [body for i, body in enumerate(code.steps) if code.steps.index(body) == i]
    values = {
        "name": name,
        "NAME": name.upper(),
        "exported": exported,
        "program": code,
        "bodies": bodies,
    }
    values |= {"recorded": recorded(exported), "runs": RUNS, "steps": STEPS}
    sources = {f"{name}.h": "header.h", f"{name}.c": "source.c", f"{name}_test.c": "test.c"}
    files = {
        Path(folder, file): _templates().get_template(f"{template}.jinja").render(values)
        for file, template in sources.items()
    }
    try:
        for path in files:
            if path.exists() and not (overwrite or _is_ours(path)):
                raise InputError(
                    f"{path} exists, and is not as an export left it. Move it, or pass "
                    "overwrite=True (--force on the command line)."
                )
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_together({path: _signed(text.encode()) for path, text in files.items()})
    except OSError as error:
        raise InputError(
            f"Cannot write to `folder` = {folder}: {error.strerror or error}."
        ) from error
    return list(files)
