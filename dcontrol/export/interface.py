"""What a policy takes and gives, as far as the policy or a plant can say."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..compiler.lower import reaches
from ..errors import InputError
from ..model import signals
from ..model.function import UserFunction, trace
from ..model.plant import Plant
from ..model.policy import (
    FunctionPolicy,
    adopted,
    as_policy,
    goal_of,
    is_stateful,
    prepared,
    sample_time,
)
from ..policies.derivative import unwrapped

_MOST_GUESSED = 32


class Interface(NamedTuple):
    """`y` and `u` are the goal's, or zero. `y_scale` is how far the output typically moves."""

    policy: Any
    dt: float | None
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    y: np.ndarray
    u: np.ndarray
    y_scale: np.ndarray


def _sizes(policy: Any) -> tuple[int, int]:
    """The fewest outputs that the policy works on, if one more would not change it; its inputs."""

    def act(*parts: Any) -> Any:
        y = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else jnp.concatenate(parts)
        return jnp.ravel(
            jnp.asarray(policy.step(policy.init(y), y)[1] if is_stateful(policy) else policy(y))
        )

    first = None
    for size in range(1, _MOST_GUESSED + 1):
        try:
            count = trace(act, "policy", [np.zeros(size)]).out_avals[0].size
        except InputError as error:
            first = first or error
            continue
        try:
            wider = trace(act, "policy", [np.zeros(size), np.zeros(1)])
        except InputError:
            return size, count
        if wider.out_avals[0].size == count and reaches(wider)[0, 1]:
            raise InputError("The policy does not show how many outputs it takes. Pass `plant`.")
        return size, count
    raise InputError(f"{first} If it takes more than {_MOST_GUESSED} outputs, pass `plant`.")


def interface(policy: Any, plant: Plant | None) -> Interface:
    if not (callable(policy) or is_stateful(policy)):
        raise InputError(f"`policy` must be a policy or a function, not a {type(policy).__name__}.")
    lens = getattr(unwrapped(policy), "lens", None)
    frame = getattr(unwrapped(policy), "frame", None) if lens is None else lens.camera
    if plant is not None:
        policy, dt, outputs, inputs = (
            as_policy(policy, plant),
            plant.dt,
            plant.outputs,
            plant.inputs,
        )
    else:
        if frame is not None:
            outputs, inputs = frame.outputs, frame.inputs
        else:
            p, m = _sizes(policy)
            outputs, inputs = signals.names(p, "outputs", "y"), signals.names(m, "inputs", "u")
        if not is_stateful(policy):
            policy = FunctionPolicy(UserFunction(policy, "policy", None))
        policy = adopted(prepared(policy))
        dt = sample_time(policy)
    low, high = signals.limits(getattr(policy, "limits", None), len(inputs), "limits")
    if plant is not None:
        low, high = np.maximum(low, plant.input_limits[0]), np.minimum(high, plant.input_limits[1])
    goal = goal_of(policy)
    y, u = (np.zeros(len(outputs)), np.zeros(len(inputs))) if goal is None else (goal.y, goal.u)
    scale = np.ones(len(outputs)) if frame is None else frame.y_scale
    return Interface(policy, dt, outputs, inputs, low, high, y, np.clip(u, low, high), scale)
