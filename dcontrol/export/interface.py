"""What a policy takes and gives, as far as the policy or a plant can say."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..compiler.dependence import reaches
from ..errors import InputError
from ..model import signals
from ..model.faults import FaultTolerant
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.policy_snapshot import as_policy, snapshot_of
from ..model.user_policy import PolicyLike, as_given, fewest_outputs, first_input
from ..runtime.arrays import Array
from ..runtime.user_code.function import trace


class Exported(NamedTuple):
    """`y` and `u` are the goal's, or zero. `y_scale` is how far the output typically moves."""

    policy: Policy
    dt: float | None
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    y: np.ndarray
    u: np.ndarray
    y_scale: np.ndarray

    @staticmethod
    def of(policy: Policy, plant: Plant | None) -> "Exported":
        own = policy.interface()
        dt, outputs, inputs, goal = own.dt, own.outputs, own.inputs, own.goal
        if plant is not None:
            dt, outputs, inputs = plant.dt, plant.outputs, plant.inputs
        elif outputs is None or inputs is None:
            p, m = _sizes(as_given(policy))
            outputs, inputs = signals.names(p, "outputs", "y"), signals.names(m, "inputs", "u")
        low, high = signals.limits(own.limits, len(inputs), "limits")
        if plant is not None:
            low, high = (
                np.maximum(low, plant.input_limits[0]),
                np.minimum(high, plant.input_limits[1]),
            )
        y, u = (np.zeros(len(outputs)), np.zeros(len(inputs))) if goal is None else (goal.y, goal.u)
        sizes = len(outputs), len(inputs)
        runnable = (
            snapshot_of(policy.prepared(), *sizes) if plant is None else as_policy(policy, plant)
        )
        if isinstance(policy, FaultTolerant):
            u = np.asarray(policy.last_input(policy.init(y.astype(np.float32))), float)
        scale = np.ones(len(outputs)) if own.output_scale is None else own.output_scale
        return Exported(runnable, dt, outputs, inputs, low, high, y, np.clip(u, low, high), scale)


def _sizes(policy: PolicyLike) -> tuple[int, int]:
    """The fewest outputs that the policy works on, if one more would not change it; its inputs."""

    def act(*parts: Array) -> Array:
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
