"""Where each name that `dcontrol` lists comes from."""

# ruff: noqa: F401
from .analysis.attraction.sampled import region_of_attraction
from .analysis.margins.judge import margins
from .analysis.margins.loss import margin_loss
from .analysis.margins.result import Margins
from .design.lqg import lqg
from .design.lqr import lqr
from .errors import (
    ArchiveError,
    Error,
    InputError,
    Interrupted,
    MarginError,
    SolveError,
    TrainingError,
)
from .estimation.states import filter_states, smooth_states
from .export.files import export_c
from .identification.identify import identify
from .identification.model import Model
from .interop.gymnasium.collect import collect
from .interop.gymnasium.environment import to_gymnasium
from .interop.gymnasium.learn_latent import learn_latent
from .interop.python_control import from_control, to_control
from .io.archive import load, save
from .io.log_files import read_log
from .latent_fit.fit import fit_latent
from .linear.equations.lyapunov import dlyap, lyap
from .linear.equations.riccati import care, dare
from .linear.kalman import kalman
from .linear.spectra import spectral_radius, stability_loss
from .linear.systems.statespace import StateSpace, tf
from .model.build import continuous, discrete
from .model.linearize import linearize, local_jacobians
from .model.log import Log
from .model.plant import Plant
from .model.policy import Policy
from .model.task import Task, uniform
from .model.trim import trim
from .planning.grid import plan_on_grid
from .planning.ilqr import Status
from .policies.derivative import WithDerivative
from .policies.direct import DirectControl
from .policies.latent import encoders
from .policies.latent.lqr import LatentLQR
from .policies.linear import LinearPolicy  # No public name, but `load` must know it.
from .policies.mlp import MLP
from .policies.pid import PID
from .policies.predictive.inference import InferenceControl
from .policies.predictive.latent_mpc import LatentMPC
from .policies.predictive.mpc import MPC
from .simulation.evaluate import evaluate
from .simulation.program import compile
from .simulation.simulate import simulate
from .training.train import train
