"""Solve a problem from one or several guesses, with the derivative of its optimum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..compiler.scalar import native
from ..linear.dense import product
from ..linear.factors import times
from ..runtime.arrays import Array
from ..runtime.trees import chosen
from .ilqr import Solution, Status, improve, second_order
from .problem import ControlProblem, Plan, TerminalLaw
from .sweep import Stages, free_inverse, sweep

_Start = tuple[Plan, TerminalLaw, Array]
"""The guess, the terminal law, and whether the guess is cold."""

_COLD_BUDGET = 5
_WAVES = np.array([(0.02, 1.0), (0.6, 1.0), (-0.6, 1.0), (0.6, 2.0), (-0.6, 2.0)])
"""The open-loop guesses: the size of a sine wave about the steady input, and its periods."""


def solve(
    problem: ControlProblem,
    guess: Plan,
    law: TerminalLaw,
    cold: Array,
    budget: int,
    tolerance: float,
) -> Solution:
    """The plan that `guess` leads to within `budget` iterations.

    If it is `cold` and not nearly right, or if it fails, other guesses are tried too. A derivative
    is that of the optimum, whatever the guess and the budget.
    """
    return _solve(problem.explicit(), lax.stop_gradient((guess, law, cold)), budget, tolerance)


def _search(problem: ControlProblem, hints: _Start, budget: int, tolerance: float) -> Solution:
    (guess, law, cold), dtype = hints, problem.x0.dtype
    steps = len(guess.u)
    phase = 2 * np.pi * (np.arange(steps) + 0.5) / steps
    waves = jnp.asarray(_WAVES[:, :1] * np.sin(_WAVES[:, 1:] * phase), dtype)

    def other(count: Array, best: Plan) -> Plan:
        u = law.u[None] + waves[count - 1][:, None] * problem.u_scale[None]
        wave = jax.tree.map(jnp.zeros_like, guess)._replace(u=u)
        # A long plan can pass the goal and leave again, and no small change undoes that.
        to_go = jax.vmap(problem.terminal)(best.x)
        near = (to_go <= 0.03 * to_go[0]) & (count == len(waves) + 1)
        arrived = law.from_stage(best, jnp.where(near.any(), jnp.argmax(near), steps + 1))
        return chosen(count > len(waves), arrived, wave)

    def attempt(state: tuple[Array, Solution]) -> tuple[Array, Solution]:
        """The guess; then roughly the waves and the best plan cut short; then the best in full."""
        (count, best), last = state, state[0] == len(waves) + 2
        start = lax.cond(count == 0, lambda *_: guess, other, count, best.plan)
        rough = (count > 0) & ~last
        most = jnp.where(cold, jnp.where(rough, 2, _COLD_BUDGET) * budget, budget)
        new = improve(problem, start, most, jnp.where(rough, 0.02, tolerance).astype(dtype))
        better = (count == 0) | last | (new.cost < best.cost - 1e-3 * jnp.abs(new.cost))
        kept = chosen(better, new, best)
        return count + 1, kept._replace(iterations=best.iterations + new.iterations)

    def goes_on(state: tuple[Array, Solution]) -> Array:
        count, best = state
        wanted = (best.status == Status.FAILED.value) | (cold & (best.iterations > 4)) | (count > 1)
        return (count <= len(waves) + 2) & wanted

    zero, failed = jnp.int32(0), jnp.int32(Status.FAILED.value)
    none = Solution(guess, jnp.array(jnp.inf, dtype), failed, zero, problem.stiffness)
    return lax.while_loop(goes_on, attempt, (zero, none))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _solve(problem: ControlProblem, hints: _Start, budget: int, tolerance: float) -> Solution:
    return native(_search)(problem, hints, budget, tolerance)


@_solve.defjvp
def _jvp(
    budget: int, tolerance: float, primals: tuple, tangents: tuple
) -> tuple[Solution, Solution]:
    problem, change = primals[0], tangents[0]
    solution = _solve(*primals, budget, tolerance)
    plan, n = solution.plan, len(problem.x0)
    z = jnp.concatenate([plan.x[:-1], plan.u], 1)

    def outcome(problem: ControlProblem, z: Array) -> tuple[Array, Array]:
        return problem.step(z[:n], z[n:])

    def lagrangian(problem: ControlProblem, z: Array, costate: Array, duals: Array) -> Array:
        after, g = outcome(problem, z)
        return problem.cost(z[:n], z[n:]) + jnp.sum(costate * after) + jnp.sum(duals * g)

    # A limit that holds is an equality, here a stiff penalty. One that gave way is soft.
    g = jax.vmap(functools.partial(outcome, problem))(z)[1]
    gave, soft = plan.multipliers >= problem.most[None], lax.stop_gradient(solution.stiffness)[None]
    duals = plan.multipliers + jnp.where(gave, soft * g, 0)
    hard = lax.stop_gradient(problem.stiffness)[None] * float(jnp.finfo(z.dtype).eps) ** -0.35
    weights = jnp.where(gave, soft, jnp.where(duals > 0, hard, 0))

    def earlier(costate: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        slope = jax.grad(lagrangian, 1)(problem, row[0], costate, row[1])
        # The free inputs' slope is zero. Feeding it back keeps an unstable plant's errors small.
        return slope[:n] + times(row[2].T, slope[n:]), costate

    V, v = second_order(problem.terminal, plan.x[-1])
    costates = lax.scan(earlier, v, (z, duals, plan.gain), reverse=True)[1]

    def stage(z: Array, costate: Array, duals: Array, weights: Array) -> tuple[Stages, tuple]:
        def terms(problem: ControlProblem, z: Array) -> tuple[Array, ...]:
            return jax.grad(lagrangian, 1)(problem, z, costate, duals), *outcome(problem, z)

        H, F, G = jax.jacfwd(terms, 1)(problem, z)
        slope, drift, moved = jax.jvp(lambda problem: terms(problem, z), (problem,), (change,))[1]
        if len(G):
            H, slope = H + product(G.T, weights[:, None] * G), slope + times(G.T, weights * moved)
        return Stages(F, H, slope, drift), (G, moved)

    def choose(H: Array, slope: Array, free: Array) -> tuple[Array, Array]:
        inverse = free_inverse(H, free)
        return -times(inverse, slope), inverse

    stages, (G, moved) = jax.vmap(stage)(z, costates, duals, weights)
    dv = jax.jvp(lambda end: jax.grad(end)(plan.x[-1]), (problem.terminal,), (change.terminal,))
    free = (problem.low[None] < plan.u) & (plan.u < problem.high[None])
    k, K, _ = sweep(stages, V, dv[1], choose, free)

    def later(dx: Array, row: tuple) -> tuple[Array, Array]:
        dz = jnp.concatenate([dx, row[0] + times(row[1], dx)])
        return times(row[2], dz) + row[3], dz

    last, dz = lax.scan(later, change.x0, (k, K, stages.F, stages.drift))
    dg = moved + jnp.sum(G * dz[:, None], 2)
    dx = jnp.concatenate([dz[:, :n], last[None]])
    still = jax.tree.map(jax.custom_derivatives.zero_from_primal, solution)
    moving = Plan(dx, dz[:, n:], still.plan.gain, jnp.where(gave, 0, weights) * dg)
    return solution, still._replace(plan=moving)
