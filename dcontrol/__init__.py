from .errors import *
from .model.plant import Plant, continuous, discrete
from .model.task import Task, uniform
from .model.trim import trim
from .model.linearize import linearize, local_jacobians
from .simulation.simulate import simulate
from .simulation.program import compile
from .simulation.evaluate import evaluate
from .linear.riccati import dare, care
from .policies.latent_lqr import LatentLQR
from .policies.mlp import MLP
from .policies import encoders
from .linear.statespace import StateSpace, tf
from .analysis.margins import margins
from .learning.train import train
from .policies.pid import PID
from .policies.derivative import WithDerivative
from .analysis.margin_loss import margin_loss
from .io.archive import save, load
