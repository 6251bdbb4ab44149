"""Direct control: apply the mean of the input that a model predicts (Raiko and Tornio, 2005)."""

from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from ..compiler.packed import packed
from ..errors import InputError
from ..estimation.estimator import Estimate, Estimator
from ..estimation.states import data_prior
from ..model.plant import Plant
from ..model.policy import Policy, Scales
from ..model.signals import unrolled
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast
from ..runtime.jit import jit
from ..runtime.precision import precise
from ..runtime.registry import stored
from ..runtime.trees import changed, filled
from ..solvers.stochastic import minimise
from .network import Trunk
from .predictive.base import last_applied, not_exportable, signal

if TYPE_CHECKING:
    from ..identification.model import Model

_STEPS, _BATCH = 3000, 128


class DirectState(NamedTuple):
    seen: Estimate
    u: Array


@stored("Habit")
class InputPredictor(eqx.Module):
    """The mean of the next input, given the state and the last input."""

    trunk: Trunk
    top: Array
    centre: Float[Array, " features"]
    scale: Float[Array, " features"]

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
    def __init__(self, model: "Model", *, seed: int = 0) -> None:
        if not hasattr(model, "examples"):
            raise InputError(
                f"`model` must come from dc.identify, not be a {type(model).__name__}."
            )
        plant = self.plant = model.plant
        own, (n, m) = plant.signals, (len(plant.states), len(plant.inputs))
        noise = np.diag(own.process_noise), np.array(own.sensor_noise)
        offsets = np.zeros((m + n + len(plant.outputs), 0))
        starts = np.asarray(plant.starts)[::8]
        self.estimator = Estimator(offsets, *noise, *data_prior(plant), starts, False)
        rng = np.random.default_rng(checks.count(seed, "seed", least=0))
        size = n + int(own.state_angles.sum()) + m
        start = Trunk(size, (48, 48), rng), np.zeros((m, 48 + size + 1))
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
    def init(self, y: ArrayLike) -> DirectState:
        return _init(self, signal(y, self.plant.outputs, "y"))

    def step(
        self,
        state: DirectState,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[DirectState, Array]:
        if reference is not None:
            raise InputError("DirectControl follows its data, and cannot follow a `reference`.")
        told = signal(applied, self.inputs, "applied")
        return _step(self, state, signal(y, self.outputs, "y"), told)

    def step_sizes(self, scales: Scales) -> "DirectControl":
        fixed, free = filled(self, 0.0), filled(self.predictor, 1.0)
        return changed(fixed, predictor=changed(fixed.predictor, trunk=free.trunk, top=free.top))

    def export_obstacle(self) -> str:
        return not_exportable(self, "runs a nonlinear filter")

    def __repr__(self) -> str:
        return f"DirectControl({self.plant})"


@jit
def _imitate(
    start: tuple[Trunk, Array], plant: Plant, examples: Array, batches: tuple[Array, Array]
) -> InputPredictor:
    """Behaviour cloning by AdamW. A batch is some rows of `examples`, and noise for each."""
    n, m = len(plant.states), len(plant.inputs)
    x, last, wanted = jnp.split(examples, [n, n + m], 1)
    features = jax.vmap(lambda x, last: _features(plant, x, last))(x, last)
    centre, scale = features.mean(0), features.std(0) + 1e-12

    def loss(weights: tuple[Trunk, Array], batch: tuple[Array, Array]) -> Array:
        law, (rows, noise), unit = InputPredictor(*weights, centre, scale), batch, scale[None, -m:]
        u = jax.vmap(lambda x, last: law(plant, x, last))(x[rows], last[rows] + noise * unit)
        return jnp.mean(((u - wanted[rows]) / unit) ** 2)

    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, _STEPS), weight_decay=1e-2)
    return InputPredictor(*minimise(loss, start, batches, optimizer)[0], centre, scale)


@jit(brief=True)
def _init(policy: DirectControl, y: Array) -> DirectState:
    policy = cast(policy, y.dtype)
    u = policy.plant.limit(jnp.asarray(policy.predictor.centre[-len(policy.plant.inputs) :]))
    return DirectState(policy.estimator.init(policy.plant, y, u), u)


@packed
def _step(
    policy: DirectControl, state: DirectState, y: Array, applied: Array | None
) -> tuple[DirectState, Array]:
    policy, state, applied = cast((policy, state, applied), y.dtype)
    plant, last = policy.plant, last_applied(state.u, applied)
    seen = policy.estimator.update(plant, state.seen, last, y)
    u = plant.limit(policy.predictor(plant, seen.mean, last))
    return DirectState(seen, u), u
