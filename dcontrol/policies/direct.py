"""Direct control: do what the inputs in a model's data did."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..errors import InputError
from ..estimation.estimator import Estimate, Estimator
from ..estimation.states import data_prior
from ..model.plant import Plant
from ..model.policy import Policy, Scales
from ..model.signals import unrolled
from ..runtime import checks
from ..runtime.arrays import Array, cast
from ..runtime.jit import jit
from ..runtime.precision import precise
from ..runtime.registry import stored
from ..runtime.trees import changed, filled
from .network import Trunk
from .predictive.base import last_applied, not_exportable, signal

_STEPS, _BATCH = 3000, 128


class DirectState(NamedTuple):
    seen: Estimate
    u: Array


@stored("Habit")
class InputPredictor(eqx.Module):
    """The mean of the next input, given the state and the last input."""

    trunk: Trunk
    top: Array
    centre: Array
    scale: Array

    def __call__(self, plant: Plant, x: Array, last: Array) -> Array:
        v, m = (_features(plant, x, last) - self.centre) / self.scale, len(last)
        return self.centre[-m:] + self.scale[-m:] * (self.top @ jnp.r_[self.trunk(v), v, 1])


def _features(plant: Plant, x: Array, last: Array) -> Array:
    return jnp.concatenate([unrolled(x, plant.signals.state_angles), last])


@stored("DirectControl", predictor="habit")
class DirectControl(Policy[DirectState]):
    """Filter the state with a model from `identify`, and apply the input that its data predict.

    It knows no cost and no goal, so it is only as good as the behaviour in those data.
    """

    plant: Plant
    estimator: Estimator
    predictor: InputPredictor

    @precise
    def __init__(self, model: Any, *, seed: int = 0) -> None:
        if not hasattr(model, "examples"):
            raise InputError(
                f"`model` must come from dc.identify, not be a {type(model).__name__}."
            )
        plant = self.plant = model.plant
        own, (n, m) = plant.signals, (len(plant.states), len(plant.inputs))
        noise = np.diag(own.process_noise), np.array(own.sensor_noise)
        offsets = np.zeros((m + n + len(plant.outputs), 0))
        self.estimator = Estimator(offsets, *noise, *data_prior(plant), plant.starts[::8], False)
        rng = np.random.default_rng(checks.count(seed, "seed", least=0))
        size = n + int(own.state_angles.sum()) + m
        start = InputPredictor(Trunk(size, (48, 48), rng), np.zeros((m, 48 + size + 1)), None, None)
        # Noise on the last input keeps the network from merely repeating it, which fits the data
        # well and fails in a loop.
        rows = rng.integers(len(model.examples), size=(_STEPS, _BATCH))
        batches = (rows, rng.normal(size=(_STEPS, _BATCH, m)))
        self.predictor = cast(_imitate(start, plant, model.examples, batches), np.float64)

    @property
    def dt(self) -> float:
        return self.plant.dt

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.plant.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.plant.outputs

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return self.plant.input_limits

    @precise
    def init(self, y: Any) -> DirectState:
        return _init(self, signal(y, self.plant.outputs, "y"))

    def step(
        self, state: DirectState, y: Any, reference: Any = None, applied: Any = None
    ) -> tuple[DirectState, Array]:
        if reference is not None:
            raise InputError("DirectControl follows its data, and cannot follow a `reference`.")
        plant = self.plant
        return _step(
            self, state, signal(y, plant.outputs, "y"), signal(applied, plant.inputs, "applied")
        )

    def step_sizes(self, scales: Scales) -> "DirectControl":
        sizes = filled(self, 0.0)
        return changed(
            sizes,
            predictor=changed(
                sizes.predictor,
                trunk=filled(self.predictor.trunk, 1.0),
                top=np.ones(self.predictor.top.shape),
            ),
        )

    def export_obstacle(self) -> str:
        return not_exportable(self, "runs a nonlinear filter")

    def __repr__(self) -> str:
        return f"DirectControl({self.plant})"


@jit
def _imitate(
    predictor: InputPredictor, plant: Plant, examples: Array, batches: Any
) -> InputPredictor:
    n, m = len(plant.states), len(plant.inputs)
    x, last, wanted = jnp.split(examples, [n, n + m], 1)
    features = jax.vmap(lambda x, last: _features(plant, x, last))(x, last)
    predictor = changed(predictor, centre=features.mean(0), scale=features.std(0) + 1e-12)
    scale = predictor.scale[None, -m:]
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, _STEPS), weight_decay=1e-2)

    def loss(weights: Any, batch: Any) -> Array:
        rows, noise = batch
        law = changed(predictor, trunk=weights[0], top=weights[1])
        u = jax.vmap(lambda x, last: law(plant, x, last))(x[rows], last[rows] + noise * scale)
        return jnp.mean(((u - wanted[rows]) / scale) ** 2)

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        change, state = optimizer.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
        return (optax.apply_updates(carry[0], change), state), None

    weights: Any = (predictor.trunk, predictor.top)
    weights = lax.scan(step, (weights, optimizer.init(weights)), batches)[0][0]
    return changed(predictor, trunk=weights[0], top=weights[1])


@jit(brief=True)
def _init(policy: DirectControl, y: Array) -> DirectState:
    policy = cast(policy, y.dtype)
    u = policy.plant.limit(jnp.asarray(policy.predictor.centre[-len(policy.plant.inputs) :]))
    return DirectState(policy.estimator.init(policy.plant, y, u), u)


@jit(packed=True)
def _step(policy: DirectControl, state: DirectState, y: Array, applied: Any) -> tuple[Any, Array]:
    policy, state, applied = cast((policy, state, applied), y.dtype)
    plant, last = policy.plant, last_applied(state.u, applied)
    seen = policy.estimator.update(plant, state.seen, last, y)
    u = plant.limit(policy.predictor(plant, seen.mean, last))
    return DirectState(seen, u), u
