"""`dare`, checks included, beside SciPy, SLICOT and Contrax, in float64."""

import functools
from typing import Any

import contrax
import control
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import dcontrol as dc

from .timing import header, once, row, seconds


def problem(n: int, seed: int = 0) -> tuple[np.ndarray, ...]:
    rng, m = np.random.default_rng(seed), max(1, n // 4)
    root = rng.normal(size=(n, n))
    A, B = rng.normal(size=(n, n)) / n**0.5, rng.normal(size=(n, m))
    return A, B, root @ root.T / n + 0.1 * np.eye(n), np.eye(m)


def slicot(*matrices: np.ndarray) -> Any:
    return control.dare(*matrices, method="slycot")


def main() -> None:
    header(
        "n", "jit (us)", "eager (us)", "first eager call (us)", "SciPy (us)", "SLICOT (us)", "ratio"
    )
    with jax.enable_x64(True):
        compiled = jax.jit(dc.dare)
        for n in (4, 12, 32, 128):
            matrices = problem(n)
            calls = [
                functools.partial(f, *matrices)
                for f in (dc.dare, scipy.linalg.solve_discrete_are, slicot)
            ]
            first = once(calls[0])
            times = seconds(functools.partial(compiled, *map(jnp.asarray, matrices)), *calls)
            shown = (f"{1e6 * t:.0f}" for t in (*times[:2], first, *times[2:]))
            row(n, *shown, min(times[2:]) / times[0])

        header("case", "dcontrol (ms)", "peer", "peer (ms)", "ratio")
        problems = [problem(4, seed) for seed in range(1024)]
        stacked, batched = (
            [jnp.array(part) for part in zip(*problems, strict=True)],
            jax.jit(jax.vmap(dc.dare)),
        )
        assert batched(*stacked).ok.all()
        ours, *peers = seconds(
            lambda: batched(*stacked),
            lambda: [scipy.linalg.solve_discrete_are(*p) for p in problems] and None,
            lambda: [slicot(*p) for p in problems] and None,
        )
        row(
            "1024 problems, n = 4",
            1e3 * ours,
            "the faster loop",
            1e3 * min(peers),
            min(peers) / ours,
        )

        def with_contrax(A: Any, B: Any, Q: Any, R: Any) -> Any:
            system = contrax.dss(A, B, jnp.eye(len(A)), jnp.zeros(B.shape), dt=1.0)
            return contrax.lqr(system, Q, R).S.sum()

        def gradient(function: Any) -> Any:
            return jax.jit(jax.value_and_grad(function, (0, 1, 2, 3)))

        def total(*matrices: Any) -> Any:
            return dc.dare(*matrices).P.sum()

        matrices = tuple(map(jnp.asarray, problem(32)))
        calls = [functools.partial(gradient(f), *matrices) for f in (total, with_contrax)]
        np.testing.assert_allclose(calls[0]()[1][0], calls[1]()[1][0], rtol=1e-6, atol=1e-6)
        ours, theirs = seconds(*calls)
        row("value and gradient, n = 32", 1e3 * ours, "Contrax", 1e3 * theirs, theirs / ours)

        header("n", "memory for the gradient, in matrices of n x n")
        for n in (32, 128, 512):
            memory = gradient(total).lower(*problem(n)).compile().memory_analysis()
            row(n, memory.temp_size_in_bytes / 8 / n**2)
