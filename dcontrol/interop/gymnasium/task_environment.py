"""The class behind `to_gymnasium`. Importing this module needs Gymnasium."""

from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from ...errors import InputError
from ...model import sampled
from ...model.task import Episode, Task
from ...runtime import checks, forking
from ...runtime.arrays import Array, ArrayLike, Scalar
from ...runtime.jit import Flat, jit
from ...runtime.trees import chosen
from ...simulation.rollout import finite_and_bounded
from .remote_environment import prepare_workers


class TaskEnvironment(gymnasium.Env):
    """The plant is stepped in float64. Observations and actions are float32, as is customary."""

    def __init__(self, task: Task, terminate: Callable[[np.ndarray], Scalar] | None) -> None:
        self.task, self.terminate, self.dt = task, terminate, task.plant.dt
        plant, names = task.plant, task.plant.outputs
        wanted = () if task.references is None else tuple(f"{name} wanted" for name in names)
        self.inputs, self.outputs = plant.inputs, names + wanted
        low, high = (limit.astype(np.float32) for limit in plant.input_limits)
        self.action_space = gymnasium.spaces.Box(low, high)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(self.outputs),))
        self._running, self._steps = False, 0
        prepare_workers()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        forking.require_threads()
        super().reset(seed=seed)
        options, n = options or {}, len(self.task.plant.states)
        checks.known(options, ("x0",), "options")
        x0 = checks.vector(options["x0"], n, "x0") if "x0" in options else None
        with jax.enable_x64(True):
            episode, state, y = _begin(self.task, self.np_random.integers(2**32), x0)
            self._fixed = jax.device_put(Flat((self.task, episode)))
        self._reference = () if episode.reference is None else np.asarray(episode.reference)
        self._state, self._running, self._steps = np.asarray(state), True, 0
        return self._observed(np.asarray(y))

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        forking.require_threads()
        if not self._running:
            raise InputError("No episode is running: call `reset` before `step`.")
        signals, size = self.task.plant.signals, len(self._state)
        u = checks.vector(action, len(self.inputs), "action")
        given = np.concatenate([self._state, u, self._noise(signals.process_noise)])
        with jax.enable_x64(True):
            result = np.asarray(_step(self._fixed, given))
        self._state, self._steps, (cost, alive) = result[:size], self._steps + 1, result[-2:]
        observation, info = self._observed(result[size:-2])
        ended = not alive or bool(self.terminate and self.terminate(info["state"]))
        self._running = bool(alive)
        return observation, -float(cost), ended, self._steps >= self.task.horizon, info

    def close(self) -> None:
        prepare_workers()  # For an environment that was made before the vector of them.

    def _noise(self, deviation: np.ndarray) -> np.ndarray:
        return deviation * self.np_random.standard_normal(len(deviation))

    def _observed(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        signals = self.task.plant.signals
        seen = np.concatenate([y + self._noise(signals.sensor_noise), self._reference])
        largest = np.finfo(np.float32).max
        observation = seen.clip(-largest, largest).astype(np.float32)
        return observation, {"state": self._state[: len(signals.states)].copy()}


@jit
def _begin(task: Task, seed: Scalar, x0: Array | None) -> tuple[Episode, Array, Array]:
    episode = task.draw(jax.random.key(seed), float)
    episode = episode if x0 is None else episode._replace(x0=x0)
    plant = task.plant_for(episode)
    state = sampled.steady(plant, episode.x0, task.goal.u)
    return episode, state.vector, sampled.measure(plant, state)


@jax.jit  # The library's `jit` would add a third to each step, by flattening the arguments again.
def _step(fixed: Flat[tuple[Task, Episode]], given: Array) -> Array:
    """One vector in and one out, since each array that crosses costs more than a small plant."""
    task, episode = fixed.tree()
    plant = task.plant_for(episode)
    n, m = len(plant.states), len(plant.inputs)
    x, held, u, noise = jnp.split(given, [n, len(given) - n - m, len(given) - n])
    before, u = sampled.Sampled(x, held.reshape(-1, m)), plant.limit(u)
    cost = task.stage_cost(x, u, sampled.measure(plant, before), episode.reference)
    after = sampled.advance(plant, before, u)
    after = after._replace(x=after.x + noise)
    measurable = jnp.isfinite(sampled.measure(plant, after)).all()
    alive = finite_and_bounded(episode.x0)(after.x) & measurable
    # A diverged episode stays at its last state, so that its observation is still a number.
    after = chosen(alive, after, before)
    return jnp.hstack([after.vector, sampled.measure(plant, after), cost, alive])
