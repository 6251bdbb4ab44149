"""Plan again at each sample, starting from the last plan."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..errors import InputError
from ..model.signals import Constants, clip
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike
from ..runtime.registry import stored
from ..runtime.trees import chosen
from .ilqr import Status
from .problem import ControlProblem, Plan, TerminalLaw
from .solve import solve


class Outcome(NamedTuple):
    """The last plan, a `Status`, and the iterations that it took; 0 before the first."""

    plan: Plan | None
    status: Array
    iterations: Array


@stored("Planner")
@dataclass(frozen=True, eq=False)
class Planner(Constants):
    """`slowest` and `fastest` bound the change of each input in one sample."""

    horizon: int
    iterations: int
    tolerance: float
    slowest: np.ndarray
    fastest: np.ndarray
    warm: bool = True

    @staticmethod
    def of(
        horizon: int,
        iterations: int,
        tolerance: float,
        rate_limits: ArrayLike | None,
        inputs: int,
        dt: float,
    ) -> "Planner":
        """From users' arguments. `rate_limits` is per second: a size, or a tuple (low, high)."""
        rates = np.inf if rate_limits is None else rate_limits
        read = functools.partial(checks.for_each, size=inputs, name="rate_limits", finite=False)
        ends = list(rates) if isinstance(rates, tuple | list) and len(rates) == 2 else []
        if not (ends and np.all(checks.real(ends[0], "rate_limits", finite=False) <= 0)):
            ends = [-read(rates), rates]
        low, high = (np.asarray(read(end)) for end in ends)
        if not np.all((low <= 0) & (high >= 0) & (low < high)):
            raise InputError(
                "`rate_limits` must be a positive size, or (low, high) with zero between them, "
                f"in input units per second; not {rate_limits!r}."
            )
        counts = checks.count(horizon, "horizon"), checks.count(iterations, "iterations")
        return Planner(*counts, checks.number(tolerance, "tolerance"), low * dt, high * dt)

    @property
    def rated(self) -> np.ndarray:
        """The inputs that have a rate limit."""
        return np.flatnonzero(np.isfinite(self.slowest) | np.isfinite(self.fastest))

    def converged(self) -> "Planner":
        """The law that this one tends to with a large budget. It needs no memory."""
        return dataclasses.replace(self, iterations=200, tolerance=1e-11, warm=False)

    def blank(self, states: int, inputs: int, constraints: int, dtype: DTypeLike) -> Outcome:
        """Before the first plan, for a problem of these sizes without its rate limits."""
        n, N = states + len(self.rated), self.horizon
        shapes = ((N + 1, n), (N, inputs), (N, inputs, n), (N, constraints + 2 * len(self.rated)))
        plan = Plan(*(jnp.zeros(shape, dtype) for shape in shapes))
        return Outcome(plan if self.warm else None, jnp.int32(0), jnp.int32(0))

    def replan(
        self, problem: ControlProblem, before: Outcome, law: TerminalLaw, last: Array
    ) -> tuple[Outcome, Array]:
        """The new outcome, and its first input. `last` is the input before, for the rate limits.

        If the solve fails, the input is the one that the last plan had for this sample.
        """
        n, m, dtype = len(problem.x0), len(problem.low), problem.x0.dtype
        old = before.plan
        if old is None:
            old = dataclasses.replace(self, warm=True).blank(n, m, len(problem.most), dtype).plan
        assert old is not None
        if len(rated := self.rated):
            problem, angles = self._with_rates(problem, last), jnp.pad(law.angles, (0, len(rated)))
            gain = jnp.pad(law.gain, ((0, 0), (0, len(rated))))
            law = TerminalLaw(jnp.concatenate([law.x, law.u[rated]]), law.u, gain, angles)
        cold = (before.iterations == 0) | (before.plan is None)
        guess = _shifted(old, problem.x0, law, cold)
        found = solve(problem, guess, law, cold & self.warm, self.iterations, self.tolerance)
        failed = found.status == Status.FAILED.value
        plan = chosen(failed, guess, found.plan)
        u = jnp.where(jnp.isfinite(plan.u[0]), plan.u[0], jnp.nan_to_num(law.u))[: len(last)]
        if len(rated):
            u = last + clip(u - last, self.slowest, self.fastest)
        return Outcome(plan if self.warm else None, found.status, found.iterations), u

    def _with_rates(self, problem: ControlProblem, last: Array) -> ControlProblem:
        """The problem whose state also holds the last input."""
        n, rated, dtype = len(problem.x0), self.rated, last.dtype
        ends = np.concatenate([self.fastest[rated], -self.slowest[rated]])
        bounded = np.isfinite(ends)

        def step(x: Array, u: Array) -> tuple[Array, Array]:
            (after, g), change = problem.step(x[:n], u), u[rated] - x[n:]
            past = jnp.concatenate([change, -change]) - np.where(bounded, ends, 0).astype(dtype)
            past = jnp.where(bounded, past, -1)
            return jnp.concatenate([after, u[rated]]), jnp.concatenate([g, past])

        def twice(own: Array, added: Array) -> Array:
            return jnp.concatenate([own, added[rated], added[rated]])

        return problem._replace(
            step=step,
            cost=lambda x, u: problem.cost(x[:n], u),
            terminal=lambda x: problem.terminal(x[:n]),
            x0=jnp.concatenate([problem.x0, last[rated]]),
            g_scale=twice(problem.g_scale, problem.u_scale),
            stiffness=twice(problem.stiffness, 30 * problem.curvature),
            most=twice(problem.most, jnp.full_like(problem.curvature, jnp.inf)),
        )


def _shifted(old: Plan, x0: Array, law: TerminalLaw, cold: Array) -> Plan:
    """The old plan one sample on, then the terminal law; only that law, if `cold`."""
    later = jax.tree.map(lambda a: jnp.concatenate([a[1:], a[-1:]]), old)
    x = jnp.where(cold, x0[None], later.x + law.turns(later.x[0], x0)[None])
    return law.from_stage(later._replace(x=x), jnp.where(cold, 0, len(old.u) - 1))
