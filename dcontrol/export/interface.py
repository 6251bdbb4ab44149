"""What a policy takes and gives, as far as the policy or a plant can say."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..compiler.lower import reaches
from ..errors import InputError
from ..model import signals
from ..model.faults import FaultTolerant
from ..model.function import trace
from ..model.plant import Plant
from ..model.policy import goal_of, prepared, sample_time
from ..model.user_policy import (
    adopted,
    as_policy,
    fewest_outputs,
    first_input,
    is_stateful,
    snapshot_of,
)
from ..policies.derivative import unwrapped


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
        xp = np if isinstance(parts[0], np.ndarray) else jnp
        return first_input(policy, xp.concatenate(parts))

    try:
        size = fewest_outputs(policy)
    except InputError as error:
        raise InputError(f"{error} If it needs more outputs, pass `plant`.") from error
    count = trace(act, "policy", [np.zeros(size)]).out_avals[0].size
    try:
        wider = trace(act, "policy", [np.zeros(size), np.zeros(1)])
    except InputError:
        return size, count
    if wider.out_avals[0].size == count and reaches(wider)[0, 1]:
        raise InputError("The policy does not show how many outputs it takes. Pass `plant`.")
    return size, count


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
        policy = snapshot_of(adopted(prepared(policy)), len(outputs), len(inputs))
        dt = sample_time(policy)
    low, high = signals.limits(getattr(policy, "limits", None), len(inputs), "limits")
    if plant is not None:
        low, high = np.maximum(low, plant.input_limits[0]), np.minimum(high, plant.input_limits[1])
    goal = goal_of(policy)
    y, u = (np.zeros(len(outputs)), np.zeros(len(inputs))) if goal is None else (goal.y, goal.u)
    if isinstance(policy, FaultTolerant):
        u = np.asarray(policy.last_input(policy.init(y.astype(np.float32))), float)
    scale = np.ones(len(outputs)) if frame is None else frame.y_scale
    return Interface(policy, dt, outputs, inputs, low, high, y, np.clip(u, low, high), scale)
