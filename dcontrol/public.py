"""Where each name that `dcontrol` lists comes from."""

# ruff: noqa: F401
from .analysis.attraction import region_of_attraction
from .analysis.margin_loss import margin_loss
from .analysis.margins import margins
from .analysis.result import Margins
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
from .io.archive import load, save
from .io.log_files import read_log
from .io.python_control import from_control, to_control
from .learning.from_costs.alternate import learn_latent
from .learning.from_costs.fit import fit_latent
from .learning.identification.identify import identify
from .learning.identification.model import Model
from .learning.train import train
from .linear.kalman import kalman
from .linear.lyapunov import dlyap, lyap
from .linear.riccati import care, dare
from .linear.spectra import spectral_radius, stability_loss
from .linear.statespace import StateSpace, tf
from .model.build import continuous, discrete
from .model.linearize import linearize, local_jacobians
from .model.log import Log
from .model.plant import Plant
from .model.policy import Policy
from .model.task import Task, uniform
from .model.trim import trim
from .planning.grid import plan_on_grid
from .planning.ilqr import Status
from .policies import encoders
from .policies.derivative import WithDerivative
from .policies.direct import DirectControl
from .policies.inference import InferenceControl
from .policies.latent_lqr import LatentLQR
from .policies.latent_mpc import LatentMPC
from .policies.lqg import lqg
from .policies.lqr import lqr
from .policies.mlp import MLP
from .policies.mpc import MPC
from .policies.pid import PID
from .simulation.collect import collect
from .simulation.environment import to_gymnasium
from .simulation.evaluate import evaluate
from .simulation.program import compile
from .simulation.simulate import simulate
