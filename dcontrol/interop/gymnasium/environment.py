"""A task as a Gymnasium environment."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ...errors import InputError
from ...model.task import Task, check_task
from ...runtime import forking
from ...runtime.arrays import Scalar
from ..extras import require

if TYPE_CHECKING:
    from gymnasium import Env


def to_gymnasium(task: Task, *, terminate: Callable[[np.ndarray], Scalar] | None = None) -> "Env":
    """An environment whose observation is the measured output and whose reward is minus the cost.

    An episode is truncated after the task's horizon. It terminates only if the state diverges or
    `terminate(x)` is true. Starts, noise, delay, `vary` and `references` are the task's. With
    `references`, the observation is the output followed by the episode's reference.

    `reset(options={"x0": state})` sets the start. `info["state"]` is the plant's state.

    It runs under `AsyncVectorEnv` with every start method.
    """
    require("gymnasium", "to_gymnasium")
    forking.require_threads()
    check_task(task)
    if terminate is not None and not callable(terminate):
        raise InputError("`terminate` must be a function of the state.")
    from .task_environment import TaskEnvironment

    return TaskEnvironment(task, terminate)
