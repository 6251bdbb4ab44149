"""Record logs from a Gymnasium environment."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree

from ...errors import InputError
from ...model.log import Log
from ...model.policy import Interface, Policy, has_user_code
from ...model.user_policy import PolicyLike, adopted, is_stateful, keywords_of
from ...runtime import checks
from ...runtime.arrays import Array, ArrayLike
from ...runtime.jit import Flat
from ...runtime.precision import default_float
from ..extras import require

if TYPE_CHECKING:
    from gymnasium import Env

ResetOptions: TypeAlias = dict[str, Any] | Callable[[np.random.Generator], dict[str, Any]] | None


def collect(
    env: "Env | str",
    policy: PolicyLike | None = None,
    *,
    steps: int = 10_000,
    noise: ArrayLike | None = None,
    episode_steps: int | None = None,
    options: ResetOptions = None,
    dt: float | None = None,
    seed: int = 0,
) -> list[Log]:
    """A log for each episode, with `cost = -reward`, and `steps` rows in all.

    Args:
        env: an environment with continuous actions, or the name of one.
        policy: a policy or a function `y -> u`. Without one, the inputs are random.
        noise: the standard deviation of the Gaussian noise on each input, in its units. By
            default 0.2 of half its range, or 0.2 where that is endless. Without a policy, the
            default is uniform over the range, or a deviation of 1.
        episode_steps: start afresh after this many steps, if the episode lasts so long.
        options: for `env.reset`; or a function of a NumPy generator that gives them.
        dt: seconds between samples. By default the environment's, else the policy's, else 1.
    """
    steps = checks.count(steps, "steps")
    rng = np.random.default_rng(checks.count(seed, "seed", least=0))
    longest = steps if episode_steps is None else checks.count(episode_steps, "episode_steps")
    with opened(env, "collect") as env:
        space, flatten = env.action_space, _flattener(env)
        low, high = action_limits(env)
        made_for = adopted(policy).interface() if is_stateful(policy) else Interface()
        dt = checks.number(_attribute(env, "dt") or made_for.dt or 1 if dt is None else dt, "dt")
        made_for.check_sample_time(dt, "the environment")
        own = [_attribute(env, kind) for kind in ("inputs", "outputs")]
        if all(isinstance(names, tuple) for names in own):
            made_for.check_names(own[0], own[1], "the environment")
        explore = _exploration(low, high, noise, policy is None, rng)
        law = None if policy is None else _Controller(policy, len(low))
        logs: list[Log] = []
        while steps:
            first = None if logs else int(rng.integers(2**31))
            seen = env.reset(seed=first, options=options(rng) if callable(options) else options)[0]
            rows, u, over = [], None, False
            while not over and len(rows) < min(steps, longest):
                y = flatten(seen)
                u = np.clip((law(y, u) if law else 0) + explore(), low, high).astype(space.dtype)
                seen, reward, terminated, truncated, _ = env.step(u.reshape(space.shape).copy())
                rows.append((u, y, -np.asarray(reward, float).item()))
                over = terminated or truncated
            u, y, cost = (np.array(column, float) for column in zip(*rows, strict=True))
            y, cost = (np.where(np.isfinite(a), a, np.nan) for a in (y, cost))
            names = {"inputs": _names(env, "inputs", u), "outputs": _names(env, "outputs", y)}
            logs.append(Log(u, y, dt=dt, cost=cost, **names))
            steps -= len(rows)
    return logs


@contextlib.contextmanager
def opened(env: "Env | str", needed_by: str) -> Iterator["Env"]:
    """The environment, checked. One that is made here from its name is closed afterwards."""
    require("gymnasium", needed_by)
    import gymnasium as gym

    with contextlib.ExitStack() as stack:
        if isinstance(env, str):
            try:
                env = stack.enter_context(gym.make(env))
            except gym.error.Error as error:
                raise InputError(f"Gymnasium cannot make {env!r}: {error}") from error
        if not isinstance(env, gym.Env):
            raise InputError(
                f"`env` must be one Gymnasium environment or its name, not a {type(env).__name__}. "
                "dc.to_gymnasium makes one from a task."
            )
        space = env.action_space
        if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            raise InputError(f"`env` must have continuous actions, a Box of floats, not {space}.")
        yield env


def action_limits(env: "Env") -> tuple[np.ndarray, np.ndarray]:
    """Some environments write the largest float where they mean no limit."""
    ends = np.array([getattr(env.action_space, end).ravel() for end in ("low", "high")], float)
    low, high = np.where(np.abs(ends) < 1e30, ends, np.copysign(np.inf, ends))
    return low, high


def _attribute(env: "Env", name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


def _names(env: "Env", kind: str, table: np.ndarray) -> tuple[str, ...] | None:
    """The signals' names, if the environment has them and no wrapper has changed their number."""
    names = _attribute(env, kind)
    fits = isinstance(names, tuple) and len(names) == table.shape[1]
    return names if fits and all(isinstance(name, str) for name in names) else None


def _flattener(env: "Env") -> Callable[[PyTree], np.ndarray]:
    space, spaces = env.observation_space, require("gymnasium", "collect").spaces
    if not space.is_np_flattenable:
        raise InputError(f"The observations of `env` must flatten to a vector, but are {space}.")
    return lambda observation: np.array(spaces.flatten(space, observation), float)


def _exploration(
    low: np.ndarray,
    high: np.ndarray,
    noise: ArrayLike | None,
    alone: bool,
    rng: np.random.Generator,
) -> Callable[[], np.ndarray]:
    """What is added to the policy's input; or the whole input, if there is no policy."""
    bounded = np.isfinite(high - low)
    ends = np.where(bounded, [low, high], np.clip(0, low + 1, high - 1) + np.array([[-1], [1]]))
    middle, half = ends.mean(0) * alone, (ends[1] - ends[0]) / 2
    if noise is None and alone:
        return lambda: np.where(bounded, rng.uniform(*ends), rng.normal(middle, half))
    deviation = 0.2 * half if noise is None else checks.for_each(noise, len(low), "noise")
    if np.any(deviation < 0):
        raise InputError(f"`noise` is a standard deviation, so it cannot be {noise!r}.")
    return lambda: middle + deviation * rng.standard_normal(len(low))


class _Controller:
    """A policy with its state. Ours run compiled; a user's own is called with NumPy arrays."""

    def __init__(self, policy: PolicyLike, inputs: int) -> None:
        if not (is_stateful(policy) or callable(policy)):
            raise InputError(
                "`policy` must be a function y -> u or have `init` and `step`, "
                f"but is a {type(policy).__name__}. The number of steps is the keyword `steps`."
            )
        self.policy, self.inputs, self.state, self.compiled = policy, inputs, None, None
        if isinstance(policy, Policy) and not has_user_code(policy):
            self.compiled = jax.device_put(Flat(policy.prepared()))

    def __call__(self, y: np.ndarray, applied: np.ndarray | None) -> np.ndarray:
        """The next input. `applied` is None at the start of an episode."""
        state = None if applied is None else self.state
        if self.compiled is None:
            self.state, u = _step(self.policy, state, y, applied)
        else:
            self.state, u = _compiled_step(self.compiled, state, y.astype(default_float()), applied)
        u = np.asarray(u, float).ravel()
        if len(u) != self.inputs or not np.isfinite(u).all():
            raise InputError(f"`policy` must give {self.inputs} finite inputs, but gave {u}.")
        return u


def _step(policy: Any, state: PyTree, y: Array, applied: Array | None) -> tuple[PyTree, ArrayLike]:
    if not is_stateful(policy):
        return None, policy(y)
    state = policy.init(y) if applied is None else state
    told = {"applied": applied} if "applied" in keywords_of(policy) else {}
    return policy.step(state, y, **told)


# The library's `jit` would add a sixth to each step, by flattening the arguments again.
_compiled_step = jax.jit(lambda policy, *others: _step(policy.tree(), *others))
