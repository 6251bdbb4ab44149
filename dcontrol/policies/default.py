"""The policy that `train` starts from when it is given none."""

from ..model.policy import Policy
from ..model.task import Task
from .latent.lqr import LatentLQR


def default_policy(task: Task, seed: int) -> Policy:
    return LatentLQR(task, seed=seed)
