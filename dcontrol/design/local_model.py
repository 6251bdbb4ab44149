"""A task near its goal: linear dynamics and a quadratic cost, in units of each signal's size.

An eager call, with float64 enabled, works in NumPy and compiles only what runs the user's code.
Under a transformation the same code works in JAX, and has a derivative.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Float

from ..errors import SolveError
from ..linear.dense import module
from ..model import episodes as drawing
from ..model.curvature import curvature, slope
from ..model.linearize import linearize
from ..model.signals import wrap
from ..model.task import Episode, Task
from ..model.trim import Equilibrium, within_limits
from ..runtime.arrays import Array, is_eager
from ..runtime.jit import jit
from ..runtime.precision import default_float
from .sizes import Values, constant, current_module, reached, sqrt

EPISODES = 256
"""How many episodes stand for the task's starts and goals."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LocalModel:
    """`x' = A x + B u`, `y = C x`, with the stage cost `v'H v + slope'v + level` of v = (x, u).

    The state includes the inputs that the plant still holds. Deviations from the goal are divided
    by the scales, and the cost by `cost_scale`. `start` and `process` are second moments, and
    `sensor` holds each output's variance.
    """

    A: Float[Values, "n n"]
    B: Float[Values, "n m"]
    C: Float[Values, "p n"]
    H: Float[Values, "n+m n+m"]
    slope: Float[Values, " n+m"]
    level: float
    start: Float[Values, "n n"]
    process: Float[Values, "n n"]
    sensor: Float[Values, " p"]
    x_scale: Float[Values, " n"]
    u_scale: Float[Values, " m"]
    y_scale: Float[Values, " p"]
    cost_scale: float
    holding: Float[Values, " m"]
    """How far the input that holds the goal moves between episodes."""

    def rescaled(self, x: Values, u: Values) -> "LocalModel":
        """The same model, in units that are `x` and `u` times the present ones."""
        xp = module(self.A)
        y = sqrt((self.C**2) @ x**2)
        y = xp.where(y > 1e-100, y, 1)
        both = xp.concatenate([x, u])
        H = self.H * xp.outer(both, both)
        of_state, whole = xp.trace(H[: len(x), : len(x)]), xp.trace(H)
        cost = xp.where(of_state != 0, of_state, xp.where(whole != 0, whole, 1))
        cost = float(cost) if xp is np else cost
        return LocalModel(
            self.A * x[None] / x[:, None],
            self.B * u[None] / x[:, None],
            self.C * x[None] / y[:, None],
            H / cost,
            self.slope * both / cost,
            self.level / cost,
            self.start / xp.outer(x, x),
            self.process / xp.outer(x, x),
            self.sensor / y**2,
            self.x_scale * x,
            self.u_scale * u,
            self.y_scale * y,
            self.cost_scale * cost,
            self.holding / u,
        )

    @property
    def disturbance(self) -> Float[Values, "n n"]:
        """The covariance of the process noise and of the changes in the holding input."""
        pushed = self.B * self.holding[None]
        return self.process + pushed @ pushed.T


@jit(brief=True)
def _cost_terms(task: Task, steps: Values) -> tuple[Array, ...]:
    n, point = len(task.goal.x), jnp.concatenate([task.goal.x, task.goal.u])

    def cost(point: Array) -> Array:
        x, u = point[:n], point[n:]
        return task.stage_cost(x, u, task.plant.measure(x, u), None)

    share = 1e-3 if point.dtype == np.float64 else 0.1  # Rounding would swamp a shorter step.
    return curvature(cost, point, steps), slope(cost, point, share * steps), cost(point)


def _semidefinite(H: Values) -> Values:
    """The nearest positive semidefinite matrix: H with its negative eigenvalues set to zero."""
    if module(H) is np:
        values, vectors = scipy.linalg.eigh(H)
        return (vectors * np.maximum(values, 0)) @ vectors.T
    # Eigenvectors have no derivative where eigenvalues repeat. This form has the same value and,
    # by the Daleckii-Krein formula, the right derivative.
    values, vectors = jnp.linalg.eigh(constant(H))
    values += 10 * jnp.finfo(H.dtype).eps * jnp.abs(values).max()
    sizes, kept = (a[:, None] + a[None] for a in (jnp.abs(values), jnp.maximum(values, 0)))
    shares = module(H).where(sizes > 0, kept / sizes, 1)
    return vectors @ (shares * (vectors.T @ H @ vectors)) @ vectors.T


def with_cost(model: LocalModel, task: Task) -> LocalModel:
    """The model with the cost's curvature over a twentieth of each scale, made convex."""
    xp, n, size = module(model.A), len(task.goal.x), len(model.A)
    embed = np.eye(len(model.H))[:, np.r_[:n, size : len(model.H)]]
    scale = xp.concatenate([model.x_scale[:n], model.u_scale])
    terms = _cost_terms(task, 0.05 * scale)
    H, tilt, level = (xp.nan_to_num(xp.asarray(term), posinf=0, neginf=0) for term in terms)
    H = embed @ _semidefinite(H * xp.outer(scale, scale)) @ embed.T
    model = replace(model, H=H, slope=embed @ (tilt * scale), level=level, cost_scale=1.0)
    return model.rescaled(xp.ones(size), xp.ones(len(model.u_scale)))


def sample_episodes(task: Task, count: int, seed: int = 0) -> tuple[Episode, Equilibrium]:
    """Episodes and their goals; in an eager call, as NumPy arrays."""
    dtype = float if is_eager() else default_float()
    episodes = drawing.draw(task, jax.random.key(seed), count, dtype)
    return jax.tree.map(current_module().asarray, (episodes, drawing.goals(task, episodes)))


def jacobians(task: Task, strict: bool = False) -> tuple[Values, ...]:
    """(A, B, C) at the goal. An entry that is not finite is zero, or an error if `strict`."""
    xp, at = current_module(), (task.plant, task.goal.x, task.goal.u)
    try:
        system = linearize(*at)
    except SolveError:
        if strict:
            raise
        system = jit(linearize, brief=True)(*at)
    found = (system.A, system.B, system.C)
    return tuple(xp.nan_to_num(xp.asarray(M), posinf=0, neginf=0) for M in found)


def open_loop_model(task: Task, A: Values, B: Values, C: Values) -> LocalModel:
    """With no cost yet, and scales from the starts, the limits and how the plant spreads those."""
    xp, plant, goal, n = module(A), task.plant, task.goal, len(task.goal.x)
    (size, m), signals = B.shape, plant.signals
    episodes, goals = sample_episodes(task, EPISODES)
    away = wrap(episodes.x0 - goals.x, signals.state_angles[None])
    start = xp.pad(away.T @ away / len(away), (0, size - n))
    process = xp.pad(np.diag(signals.process_noise**2), (0, size - n))
    with jax.numpy_rank_promotion("allow"):
        held = xp.asarray(goals.ok & within_limits(plant, goals.u))[:, None]
    holding = sqrt(xp.mean(xp.where(held, goals.u - goal.u[None], 0) ** 2, 0))
    rounding = max(1e-9, 10 * np.finfo(A.dtype).eps)
    holding = xp.where(holding < rounding * (abs(goal.u) + 1e-3), 0, holding)

    room = np.nan_to_num((signals.high - signals.low) / 2, posinf=0)
    spread, push = start + process, xp.maximum(room / 4, holding)
    moved = spread.any() | (B * push[None]).any()
    pushed = B * xp.where(moved, push, xp.maximum(abs(goal.u) / 10, 1e-2))[None]
    steps = min(max(size, task.horizon // 10), 200)
    x, effect = reached(A, B, spread, steps, pushed @ pushed.T)
    # An input without limits is as large as it takes to move the states by their own size.
    leverage = (effect[:n] / xp.where(x > 0, x, np.inf)[:n, None]).max(0)
    u = xp.where(room > 0, room, 1 / xp.where(leverage > 0, leverage, 1))
    x = xp.concatenate([xp.where(x > 0, x, effect @ u)[:n], xp.tile(u, signals.held)])
    ones = (xp.ones(size), xp.ones(m), xp.ones(len(C)))
    no_cost = (xp.zeros((size + m,) * 2), xp.zeros(size + m), 0.0)
    sensor = xp.asarray(signals.sensor_noise**2)
    raw = LocalModel(A, B, C, *no_cost, start, process, sensor, *ones, 1.0, holding)
    return raw.rescaled(xp.where(x > 0, x, 1), u)
