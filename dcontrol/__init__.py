"""Write a plant as a function, train a policy through compiled rollouts, check its margins.

The names below load on first use, so that the command line can answer before JAX has started.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .public import *  # noqa: F403

__all__ = [  # noqa: F405, RUF022
    # Plants and tasks
    "Plant", "continuous", "discrete", "trim", "linearize", "local_jacobians", "Task", "uniform",
    # Policies and simulation
    "Policy", "LatentLQR", "encoders", "MLP", "PID", "WithDerivative",
    "MPC", "LatentMPC", "InferenceControl", "DirectControl", "Status", "plan_on_grid",
    "simulate", "compile", "evaluate", "train",
    # Working from data
    "Log", "read_log", "identify", "Model", "filter_states", "smooth_states",
    "fit_latent", "learn_latent",
    # Linear design
    "StateSpace", "tf", "dare", "care", "dlyap", "lyap", "lqr", "kalman", "lqg",
    # Analysis
    "spectral_radius", "stability_loss", "Margins", "margins", "margin_loss",
    "region_of_attraction",
    # Files and other libraries
    "save", "load", "export_c", "to_control", "from_control", "to_gymnasium", "collect",
    # Errors
    "Error", "InputError", "SolveError", "MarginError", "TrainingError", "ArchiveError",
    "Interrupted",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dcontrol' has no attribute {name!r}")
    public = importlib.import_module("dcontrol.public")
    globals().update({name: getattr(public, name) for name in __all__})
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
