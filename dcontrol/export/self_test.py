"""Record steps of a policy in Python, for the exported self-test to replay."""

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.backends.c.expressions import table
from ..runtime.jit import jit
from .interface import Exported
from .program import finest_precision, first_memory, limited_step

RUNS, STEPS = 16, 4


def _inputs(
    exported: Exported, ys: np.ndarray, references: np.ndarray, applieds: np.ndarray
) -> np.ndarray:
    """What the policy does, in the precision of `ys`. On a fault it holds, as the C does."""
    step, us = (
        jit(lambda m, y, r, a: limited_step(exported, m, y, r, a), brief=True),
        np.zeros(applieds.shape),
    )
    for run in range(RUNS):
        memory = first_memory(exported, jnp.asarray(ys[run, 0]))
        for k in range(STEPS):
            extras = (
                references[run, k] if run & 2 else None,
                applieds[run, k] if run & 1 else None,
            )
            after, _ = step(memory, ys[run, k], extras[0], extras[1])
            floats = (a for a in jax.tree.leaves(after) if jnp.issubdtype(a.dtype, np.floating))
            if all(np.isfinite(leaf).all() for leaf in floats):
                memory = after
            us[run, k] = memory.sent
    return us


def recorded(exported: Exported) -> list[str]:
    """Short runs at distances from the goal up to its usual range, with each set of arguments."""
    rng = np.random.default_rng(0)
    size = np.geomspace(1e-3, 1, RUNS)[:, None, None]

    def near(centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        walk = rng.normal(size=(RUNS, STEPS, len(centre))) * 0.3 ** (np.arange(STEPS) > 0)[:, None]
        return (centre + size * scale * walk.cumsum(1)).astype(np.float32)

    span = exported.high - exported.low
    given = {
        "ys": near(exported.y, exported.y_scale),
        "references": near(exported.y, exported.y_scale / 3),
    }
    given["applieds"] = near(exported.u, np.where(np.isfinite(span), span / 4, 1))
    # The C keeps some values in float32 and others in more, so it may lie nearer either result.
    with jax.enable_x64(False):
        single = _inputs(exported, *given.values())
    finest = finest_precision(exported)
    with jax.enable_x64(finest is np.float64):
        double = _inputs(exported, *(array.astype(finest) for array in given.values()))
    slack = 1e-4 * np.where(np.isfinite(span), span, 2 * np.abs(single).max((0, 1)))
    most = np.finfo(np.float32).max
    bounds = {"lows": np.fmin(single, double) - slack, "highs": np.fmax(single, double) + slack}
    bounds = {name: bound.clip(-most, most).astype(np.float32) for name, bound in bounds.items()}
    return [table(name, array) for name, array in (given | bounds).items()]
