"""Iterative LQR (Li and Todorov, 2004).

Input limits are met exactly (Tassa, Mansard and Todorov, 2014); others by an augmented Lagrangian.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..linear.dense import product
from ..linear.factors import convex, times
from ..runtime.arrays import Array
from ..runtime.trees import chosen
from .problem import ControlProblem, Plan
from .sweep import Stages, sweep, within_box


class Status(enum.IntEnum):
    """How a solve ended."""

    CONVERGED = 0
    UNFINISHED = 1
    """The budget ran out, or no step helped. The plan is the best that was found."""
    FAILED = 2
    """No plan had a finite cost and slope."""


class Solution(NamedTuple):
    plan: Plan
    cost: Array
    status: Array
    iterations: Array
    stiffness: Array


class _Path(NamedTuple):
    x: Array
    u: Array
    g: Array
    cost: Array
    size: Array
    """The sum of the magnitudes of the cost's terms, which sets its rounding error."""


def _forward_pass(problem: ControlProblem, x: Array, u: Array, gain: Array) -> _Path:
    def step(now: Array, row: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        u = jnp.clip(row[1] + times(row[2], now - row[0]), problem.low, problem.high)
        after, g = problem.step(now, u)
        return after, (now, u, g)

    last, (x, u, g) = lax.scan(step, problem.x0, (x[:-1], u, gain))
    costs = jnp.append(jax.vmap(problem.cost)(x, u), problem.terminal(last))
    return _Path(jnp.concatenate([x, last[None]]), u, g, costs.sum(), jnp.abs(costs).sum())


def _penalty_slope(multipliers: Array, stiffness: Array, g: Array) -> Array:
    """The slope of the penalty, which at the solution is the constraints' multiplier."""
    return jnp.maximum(multipliers + stiffness[None] * g, 0)


def _merit(path: _Path, multipliers: Array, stiffness: Array) -> Array:
    duals = _penalty_slope(multipliers, stiffness, path.g)
    penalty = (duals - multipliers) * (duals + multipliers) / stiffness[None]
    total = path.cost + jnp.sum(penalty) / 2
    return jnp.where(jnp.isfinite(total), total, jnp.inf)


def second_order(function: Callable[[Array], Array], point: Array) -> tuple[Array, Array]:
    """The Hessian and the gradient."""
    return jax.jacfwd(lambda point: (jax.grad(function)(point),) * 2, has_aux=True)(point)


def _expansion(
    problem: ControlProblem, path: _Path, multipliers: Array, stiffness: Array
) -> tuple[Stages, Array, Array]:
    n = len(problem.x0)

    def stage(z: Array, duals: Array) -> Stages:
        F, G = jax.jacfwd(lambda z: problem.step(z[:n], z[n:]))(z)
        H, slope = _finite(*second_order(lambda z: problem.cost(z[:n], z[n:]), z))
        H = convex(H)
        if len(G):
            H += product(G.T, jnp.where(duals > 0, stiffness, 0)[:, None] * G)
            slope += times(G.T, duals)
        return Stages(F, H, slope)

    z = jnp.concatenate([path.x[:-1], path.u], 1)
    V, v = _finite(*second_order(problem.terminal, path.x[-1]))
    return jax.vmap(stage)(z, _penalty_slope(multipliers, stiffness, path.g)), convex(V), v


def _finite(*derivatives: Array) -> list[Array]:
    """A norm has no derivative at its least point. Zero serves there."""
    return [jnp.where(jnp.isfinite(a), a, 0) for a in derivatives]


class _Iterate(NamedTuple):
    iteration: Array
    done: Array
    failed: Array
    path: _Path
    gain: Array
    multipliers: Array
    growth: Array
    damping: Array


def improve(problem: ControlProblem, guess: Plan, budget: Array, tolerance: Array) -> Solution:
    """Iterate from `guess` until no input moves by more than `tolerance` times its scale."""
    dtype, constrained = problem.x0.dtype, bool(len(problem.most))
    eps = float(jnp.finfo(dtype).eps)
    tolerance = jnp.maximum(tolerance, 100 * eps)

    def iterate(now: _Iterate) -> _Iterate:
        path, stiffness = now.path, now.growth * problem.stiffness
        added = jnp.diag((now.damping + eps) * problem.curvature)
        k, gain, slope = sweep(
            *_expansion(problem, path, now.multipliers, stiffness),
            lambda H, slope, u: within_box(H + added, slope, problem.low - u, problem.high - u),
            path.u,
        )
        before = _merit(path, now.multipliers, stiffness)
        rounding = 20 * eps * (path.size + jnp.abs(before))
        length = jnp.max(jnp.abs(k) / problem.u_scale[None]) * (1 + now.damping)
        small = (length <= tolerance) | (jnp.abs(slope) * (1 + now.damping) <= 0.01 * rounding)

        def attempt(state: tuple[Array, Array, _Path]) -> tuple[Array, Array, _Path]:
            share = state[0]
            new = _forward_pass(problem, path.x, path.u + share * k, gain)
            after = _merit(new, now.multipliers, stiffness)
            better = after <= before + 0.05 * share * jnp.minimum(slope, 0) + rounding
            return 0.35 * share, better | (small & jnp.isfinite(after)), new

        share, better, new = lax.while_loop(
            lambda state: ~state[1] & (state[0] > 0.01),
            attempt,
            (jnp.ones((), dtype), jnp.array(False), path),
        )
        path, gain = chosen(better, (new, gain), (path, now.gain))
        eased = jnp.where(now.damping > 1e-2, now.damping / 10, 0)
        damping = jnp.where(share > 0.1, eased, now.damping)
        damping = jnp.where(better, damping, jnp.maximum(30 * now.damping, 0.03))
        done, multipliers, growth = small & better, now.multipliers, now.growth
        if constrained:
            wanted = jnp.minimum(_penalty_slope(multipliers, stiffness, path.g), problem.most[None])
            gap = jnp.max(jnp.abs(wanted - multipliers) / (stiffness * problem.g_scale)[None])
            update = better & (done | (length <= jnp.minimum(3 * gap, 0.03)))
            done &= gap <= 0.1 * tolerance + 10 * eps
            multipliers = jnp.where(update, wanted, multipliers)
            growth = jnp.where(update & ~done, jnp.minimum(5 * growth, eps**-0.25), growth)
        failed = ~jnp.isfinite(before) | (~jnp.isfinite(slope) & (now.iteration == 0))
        return _Iterate(now.iteration + 1, done, failed, path, gain, multipliers, growth, damping)

    no, one = jnp.array(False), jnp.ones((), dtype)
    path = _forward_pass(problem, guess.x, guess.u, guess.gain)
    last = lax.while_loop(
        lambda now: (now.iteration < budget) & ~now.done & ~now.failed & (now.damping < 1e6),
        iterate,
        _Iterate(jnp.int32(0), no, no, path, guess.gain, guess.multipliers, one, 0 * one),
    )
    cost = _merit(last.path, 0 * last.multipliers, problem.stiffness)
    status = jnp.where(last.done, Status.CONVERGED.value, Status.UNFINISHED.value)
    return Solution(
        Plan(last.path.x, last.path.u, last.gain, last.multipliers),
        jnp.where(last.failed, jnp.inf, cost),
        jnp.where(last.failed, Status.FAILED.value, status).astype(jnp.int32),
        last.iteration,
        last.growth * problem.stiffness,
    )
