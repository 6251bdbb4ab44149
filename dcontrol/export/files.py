"""Write a policy as C source files."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import jax
import jinja2
import numpy as np

from ..compiler.c import literal, table
from ..errors import InputError
from ..io.atomic import write_atomically
from ..model.plant import Plant
from ..model.policy import Iterative
from ..policies.derivative import unwrapped
from ..policies.direct import DirectControl
from .interface import Interface, interface
from .program import first_state, limited_step, program

_RUNS, _STEPS = 16, 4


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


def _recorded(face: Interface) -> list[str]:
    """Short runs at distances from the goal up to its usual range, with each set of arguments."""
    rng = np.random.default_rng(0)
    size = np.geomspace(1e-3, 1, _RUNS)[:, None, None]

    def near(centre: np.ndarray, scale: Any) -> np.ndarray:
        walk = (
            rng.normal(size=(_RUNS, _STEPS, len(centre))) * 0.3 ** (np.arange(_STEPS) > 0)[:, None]
        )
        return (centre + size * scale * walk.cumsum(1)).astype(np.float32)

    span = face.high - face.low
    ys, references = near(face.y, face.y_scale), near(face.y, face.y_scale / 3)
    applieds = near(face.u, np.where(np.isfinite(span), span / 4, 1))
    step, us = jax.jit(lambda *args: limited_step(face, *args)), np.zeros_like(applieds)
    for run in range(_RUNS):
        state, last = first_state(face, ys[run, 0]), face.u
        for k in range(_STEPS):
            extras = (
                references[run, k] if run & 2 else None,
                applieds[run, k] if run & 1 else None,
            )
            after, u = step(state, ys[run, k], *extras)
            if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((after, u))):
                state, last = after, u
            us[run, k] = last
    tolerances = 1e-4 * np.where(np.isfinite(span), span, 2 * np.abs(us).max((0, 1)))
    tables = {"ys": ys, "references": references, "applieds": applieds, "us": us}
    return [
        table(k, a) for k, a in (tables | {"tolerances": tolerances.astype(np.float32)}).items()
    ]


def _signed(text: bytes) -> bytes:
    digest = hashlib.sha256(text).hexdigest()[:16]
    return f"/* Written by dcontrol. Checksum of the rest: {digest} */\n".encode() + text


def _is_ours(path: Path) -> bool:
    """Whether the file is as an export left it, but for the ends of its lines."""
    text = path.read_bytes().replace(b"\r\n", b"\n")
    return text == _signed(text.partition(b"\n")[2])


def export_c(
    policy: Any,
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
    if isinstance(unwrapped(policy), Iterative | DirectControl):
        raise InputError(
            f"{type(unwrapped(policy)).__name__} runs a solver or a nonlinear filter at each "
            "sample, and cannot be exported to C. Train a LatentLQR on its task, and export that."
        )
    with jax.enable_x64(False):
        face = interface(policy, plant)
        code, recorded = program(face), _recorded(face)
    bodies = [body for i, body in enumerate(code.steps) if code.steps.index(body) == i]
    values = {"name": name, "NAME": name.upper(), "face": face, "program": code, "bodies": bodies}
    values |= {"recorded": recorded, "runs": _RUNS, "steps": _STEPS}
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
        for path, text in files.items():
            write_atomically(path, _signed(text.encode()))
    except OSError as error:
        raise InputError(f"Cannot write to `folder` = {folder}: {error.strerror}.") from error
    return list(files)
