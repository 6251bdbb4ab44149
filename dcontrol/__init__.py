from .errors import *
from .model.plant import Plant, continuous, discrete
from .model.task import Task, uniform
from .model.trim import trim
from .model.linearize import linearize, local_jacobians
from .simulation.simulate import simulate
from .simulation.program import compile
from .simulation.evaluate import evaluate
from .linear.riccati import dare, care
