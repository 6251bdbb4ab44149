"""A task that is seen through pictures, restated with the few readings that its pictures give."""

import dataclasses
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import PyTree

from ...design.local_design import local_design
from ...design.local_model import sample_episodes
from ...errors import InputError
from ...linear.equations.diagnosis import unreachable_mode
from ...model.linearize import linearize
from ...model.plant import Plant
from ...model.signals import wrap
from ...model.task import Episode, Task
from ...model.trim import Equilibrium
from ...runtime.arrays import Array, is_eager
from ...runtime.jit import jit
from ...runtime.registry import self_contained
from ...runtime.trees import changed
from ...runtime.user_code.function import UserFunction

_EPISODES = 128
_PIXEL_NOISE = 0.1
"""The noise that is planned for even in clean pictures, as a share of their contrast."""
_NOISE_FACTOR = 3.0
"""How many times more of the pixels' noise an extractor passes than the best estimate would."""


@dataclass(frozen=True)
class Surrogate:
    """`task` is `original` with the output `rows @ x`, and its distractors held still.

    Attributes:
        rows: the combinations of states that show in the picture and matter to the cost.
        distractors: which states the cost does not depend on, even through other states.
        slope: the picture's Jacobian by the state, at the goal.
        scale: each state's typical distance from the goal.
        contrast: a pixel's typical distance from its value at the goal.
    """

    original: Task
    task: Task
    rows: np.ndarray
    distractors: np.ndarray
    slope: np.ndarray
    scale: np.ndarray
    contrast: float

    @staticmethod
    def of(task: Task) -> "Surrogate":
        if not isinstance(task, Task) or not is_eager():
            raise InputError("An image encoder needs a dc.Task, outside jit, vmap and grad.")
        if task.references is not None:
            raise InputError("An image encoder cannot train on `references`. Give one `goal`.")
        plant, goal = task.plant, task.goal
        with jax.enable_x64(True):
            x = open_loop_states(task, sample_episodes(task, _EPISODES)[0], min(task.horizon, 10))
            x = np.where(np.isfinite(x), x, goal.x)
            links, costs, slope, contrast = map(np.asarray, _survey(task, x[:, -1]))
        away = wrap(x - goal.x, plant.signals.state_angles[None, None])
        scale = np.sqrt(np.median(np.mean(away**2, 1), 0))
        scale = np.where(scale > 0, scale, 1)
        matters = costs
        for _ in plant.states:
            matters = matters | links[matters].any(0)
        rows = _visible(slope * matters, scale)
        grain = np.hypot(plant.signals.sensor_noise, _PIXEL_NOISE * contrast)
        blur = np.linalg.pinv(slope * matters @ np.linalg.pinv(rows)) * grain
        restated = _restated(
            task, rows, ~matters, _NOISE_FACTOR * np.linalg.norm(blur, axis=1), slope
        )
        sizes = local_design(restated, integral=False).model.x_scale[: len(scale)]
        scale = np.where(matters, sizes, scale)
        return Surrogate(task, restated, rows, ~matters, slope, scale, float(contrast))

    @property
    def obstacle(self) -> str | None:
        """Why the true loop cannot be stable whatever the policy, if the distractors make it so."""
        plant, goal = self.original.plant, self.original.goal
        if not self.distractors.any():
            return None
        system = linearize(plant, goal.x, goal.u)
        names = tuple(np.array(plant.states)[self.distractors].tolist())
        if mode := unreachable_mode(np.asarray(system.A), np.asarray(system.B), discrete=True):
            return (
                f"The plant cannot be stabilised at its goal: no input acts on its mode at {mode}, "
                f"which is not stable. If that is in {names}, "
                "which the cost ignores, make them die down, or train with stabilize=False."
            )
        return None


def open_loop_states(task: Task, episodes: Episode, steps: int) -> np.ndarray:
    """The states of these episodes under the plant's own noise and a small random input."""
    rng, plant = np.random.default_rng(0), task.plant
    low, high = plant.input_limits
    size = np.where(np.isfinite(high - low), (high - low) / 8, 1e-2 * (1 + np.abs(task.goal.u)))
    u = task.goal.u + size * rng.normal(size=(len(episodes.x0), steps, len(size)))
    noise = plant.signals.process_noise * rng.normal(size=(*u.shape[:2], len(plant.states)))
    return np.asarray(_open_loop_states(task, episodes, u, noise))


@jit
def _open_loop_states(task: Task, episodes: Episode, u: Array, noise: Array) -> Array:
    def one(episode: Episode, u: Array, noise: Array) -> Array:
        def step(x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            return task.plant_for(episode).advance(x, task.plant.limit(row[0])) + row[1], x

        return jax.lax.scan(step, episode.x0, (u, noise))[1]

    return jax.vmap(one)(episodes, u, noise)


@jit
def _survey(task: Task, states: Array) -> tuple[Array, ...]:
    """Which states move which, and which the cost; the picture's slope; and its contrast."""
    plant, u = task.plant, task.goal.u

    def cost(x: Array) -> Array:
        return task.stage_cost(x, u, plant.measure(x, u), None)

    def one(x: Array) -> tuple[Array, ...]:
        away = jnp.mean((plant.measure(x, u) - task.goal.y) ** 2)
        return jax.jacfwd(plant.f)(x, u) != 0, jax.jacfwd(cost)(x) != 0, away

    links, costs, away = jax.lax.map(one, states)
    slope = jax.jacfwd(plant.measure)(task.goal.x, u)
    return links.any(0), costs.any(0), slope, jnp.sqrt(jnp.nanmean(away))


def _visible(slope: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The fewest combinations of states that explain the slope: where they can be, lone states."""
    if not (np.isfinite(slope).all() and slope.any()):
        raise InputError(
            "At the goal, the picture has no finite, nonzero slope by any state that matters to "
            "the cost. Draw with soft edges, keep the goal in view, and take no root of zero."
        )
    R, order = scipy.linalg.qr(slope * scale, mode="economic", pivoting=True)[1:]  # pyright: ignore
    rank = int(np.sum(np.abs(np.diag(R)) > 1e-5 * abs(R[0, 0])))
    rows = np.zeros((rank, len(scale)))
    rows[:, order] = np.linalg.solve(R[:rank, :rank], R[:rank])
    rows = np.where(np.abs(rows) > 1e-4, rows, 0) * scale[order[:rank], None] / scale
    rows = np.where(np.abs(rows - rows.round()) < 1e-9, rows.round(), rows)
    return rows[np.argsort(order[:rank])]


@self_contained
class _Readings(eqx.Module):
    rows: tuple[tuple[float, ...], ...] = eqx.field(static=True)

    def __call__(self, x: Array, u: Array, params: PyTree) -> Array:
        return np.array(self.rows, x.dtype) @ x


@self_contained
class _WithoutDistractors(eqx.Module):
    """The plant's own `f`, but with the distractors returning to the goal at once."""

    plant: Plant
    goal: Array
    distractors: tuple[bool, ...] = eqx.field(static=True)

    def __call__(self, x: Array, u: Array, params: PyTree) -> Array:
        plant, goal = self.plant, jnp.asarray(self.goal, x.dtype)
        home = goal if plant.integrator is None else (goal - x) / plant.dt
        return jnp.where(
            np.array(self.distractors), home, plant.dynamics(x, u, params, dtype=x.dtype)
        )


@self_contained
class _PictureCost(eqx.Module):
    task: Task

    def __call__(self, x: Array, u: Array) -> Array:
        return self.task.stage_cost(x, u, self.task.plant.measure(x, u), None)


def _restated(
    task: Task, rows: np.ndarray, distractors: np.ndarray, noise: np.ndarray, slope: np.ndarray
) -> Task:
    plant, signals = task.plant, task.plant.signals
    x, u = np.asarray(task.goal.x), np.asarray(task.goal.u)
    turns = ((rows == 0) | (signals.state_angles & (rows == rows.round()))).all(1)
    signals = dataclasses.replace(
        signals,
        outputs=tuple("+".join(np.array(plant.states)[row != 0]) for row in rows),
        output_angles=turns,
        process_noise=signals.process_noise * ~distractors,
        sensor_noise=noise,
    )
    point, dynamics = (x, u, plant.params), plant.dynamics
    if distractors.any():
        dynamics = UserFunction.of(
            _WithoutDistractors(plant, x, tuple(distractors.tolist())), "f", point, x.shape
        )
    output = UserFunction.of(_Readings(tuple(map(tuple, rows.tolist()))), "output", point)
    tracked = task.tracked
    if tracked is not None:
        of_x, of_u, of_y = np.split(np.asarray(tracked), [len(x), len(x) + len(u)], 1)
        tracked = np.hstack([of_x + of_y @ slope, of_u, np.zeros((len(tracked), len(rows)))])
    return changed(
        task,
        plant=dataclasses.replace(plant, dynamics=dynamics, output=output, signals=signals),
        cost=task.cost or UserFunction.of(_PictureCost(task), "output_cost", (x, u), ()),
        output_cost=None,
        goal=Equilibrium(x, u, rows @ x, task.goal.ok, signals),
        tracked=tracked,
    )
