"""The latent LQR: an encoder, a linear model of what it encodes, and that model's Riccati gain."""

import dataclasses
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ...design.local_design import LocalDesign, local_design
from ...errors import InputError
from ...linear.dense import product
from ...model.policy import Goal, Interface, Policy, Scales, has_user_code
from ...model.signals import WIDE, excess
from ...model.task import Task
from ...model.training_hooks import Pretraining
from ...runtime import checks
from ...runtime.arrays import Array, ArrayLike, cast, is_concrete
from ...runtime.jit import jit
from ...runtime.precision import default_float, precise
from ...runtime.registry import stored
from ...runtime.trees import changed, filled
from ...runtime.user_code.function import UserFunction
from ..integral import IntegralAction
from ..scaling import ScaledPolicy, Scaling
from ..vision.extractor import FeatureExtractor
from ..vision.pretraining import pretraining_for
from ..vision.surrogate import Surrogate
from . import encoders
from . import model as latent_model
from .encoder import Encoder, EncoderDesign, EncoderInput, LatentState, relative_step
from .model import LatentModel
from .parametrization import ActionParametrization, with_actions

_SPARE = 12
"""Latent coordinates beyond the plant's own, for what is nonlinear in its dynamics and cost."""


EncoderChoice = Encoder | encoders.Static | encoders.Window | encoders.Observer


@stored("LatentLQR", added=("restraint",), scaling="frame", leak=None)
class LatentLQR(ScaledPolicy[LatentState]):
    """`u = u_goal - K z`, limited, with `z` from an encoder and `K` the LQR gain of (A, B, Q, R).

    A new one is the LQR of the plant's linearisation at the goal, behind a state estimate.

    Args:
        latent: the size of z. By default the plant's order plus 12.
        encoder: `encoders.Static()`, `Window(length)`, `Observer()` or `Image()`; an `Encoder`
            of your own; or a function or Equinox module `y -> z`. By default Image for many outputs
            of a few states, Static if the output gives the state, else Observer.
        integral: integral action. By default on where `vary` or `references` would leave an offset.
        hidden: the widths of the encoder's hidden layers.
    """

    encoder: Encoder
    model: LatentModel
    integral: IntegralAction = eqx.field(static=True)
    cost_scale: float = eqx.field(static=True)
    model_dt: float = eqx.field(static=True)
    restraint: Array | None = eqx.field(default=None, kw_only=True)
    """Set by training: see `IntegralAction.update`."""

    def __init__(
        self,
        task: Task,
        *,
        latent: int | None = None,
        encoder: EncoderChoice | encoders.Image | Callable[..., ArrayLike] | None = None,
        integral: bool | None = None,
        hidden: Sequence[int] = (48, 48),
        seed: int = 0,
    ) -> None:
        rng, extractor = np.random.default_rng(checks.count(seed, "seed", least=0)), None
        encoder = encoders.Image() if encoder is None and shows_pictures(task) else encoder
        if isinstance(encoder, encoders.Image):
            surrogate = Surrogate.of(task)
            task, (extractor, encoder) = surrogate.task, encoder.parts(surrogate, rng)
        design = local_design(task, integral)
        self.scaling, self.integral = Scaling.of(task, design), IntegralAction.of(design)
        self.cost_scale, self.model_dt = design.model.cost_scale, task.plant.dt
        encoder = _default_encoder(design) if encoder is None else encoder
        if isinstance(encoder, EncoderChoice):
            size = len(design.A) + _SPARE if latent is None else checks.count(latent, "latent")
            embed = latent_model.embedding(design, size)
            widths = tuple(checks.count(width, "hidden") for width in hidden)
            built = encoder.build(
                EncoderDesign(self.scaling, design, embed, task.horizon, widths, rng)
            )
        else:
            built, embed = _from_function(encoder, self.scaling, design, latent)
        model = _with_offsets(latent_model.from_design(design, embed, rng), task, design, embed)
        # A cross term in the cost, or a small z, makes K differ from the design's.
        wanted = design.K @ np.linalg.pinv(embed)
        built = with_actions(built, model.solved().gain, [wanted @ p for p in built.readout])
        built = built if extractor is None else encoders.ImageEncoder.of(built, extractor)
        parts, self.leak, self.restraint = cast((built, model), default_float()), None, None
        self.encoder, self.model = jax.tree.map(
            lambda a: jax.device_put(a) if eqx.is_array(a) else a, parts
        )

    @property
    def extractor(self) -> FeatureExtractor | None:
        """What turns a picture into the few outputs that the scaling and the encoder work on."""
        return self.encoder.front_end()

    @property
    def goal(self) -> Goal:
        return self.scaling.goal if self.extractor is None else self.extractor.signals.goal

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.scaling.outputs if self.extractor is None else self.extractor.signals.outputs

    @property
    def angles(self) -> np.ndarray:
        return self.scaling.angles if self.extractor is None else np.zeros(len(self.goal.y), bool)

    def sensed(self, y: ArrayLike, name: str = "y") -> Array:
        """An output, checked, as the scaling takes it."""
        return (
            self.scaling.measurement(y, name)
            if self.extractor is None
            else self.extractor.read(y, name)
        )

    def with_extractor(self, extractor: FeatureExtractor | None) -> "LatentLQR":
        """The same law behind another extractor, or on the readings themselves."""
        if extractor is self.extractor:
            return self
        return changed(self, encoder=encoders.ImageEncoder.of(self.encoder, extractor))

    def _plain(self) -> LatentModel:
        return cast(self.model, np.float64) if is_concrete(self.model) else self.model

    @property
    def A(self) -> Float[Array, "z z"]:
        return self._plain().A

    @property
    def B(self) -> Float[Array, "z m"]:
        """For the input's deviation from the one that holds the goal, in the plant's units."""
        return self._plain().B / self.scaling.u_scale[None]

    @property
    def Q(self) -> Float[Array, "z z"]:
        return self._plain().weights()[0] * self.cost_scale

    @property
    def R(self) -> Float[Array, "m m"]:
        scale = self.scaling.u_scale
        return self._plain().weights()[1] * (self.cost_scale / np.outer(scale, scale))

    @property
    def K(self) -> Float[Array, "m z"]:
        return self.model.solved().gain * self.scaling.u_scale[:, None]

    def init(self, y: ArrayLike) -> LatentState:
        y = self.sensed(y)
        encoder = cast(self.encoder, y.dtype)
        return LatentState(
            encoder.guess(self.scaling.deviation_of(y, None).error),
            encoder.init(self.scaling, y),
            jnp.zeros(self.integral.size, y.dtype),
            self.scaling.resting_input(y.dtype),
            jnp.zeros_like(y),
        )

    def control_law(
        self, state: LatentState, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[LatentState, Array]:
        reference = None if reference is None else self.sensed(reference, "reference")
        step = _step if has_user_code(self.encoder) else _compiled_step
        return step(self, self.model.solved(), state, self.sensed(y), reference, applied)

    def interface(self) -> Interface:
        own = self.scaling if self.extractor is None else self.extractor.signals
        return super().interface()._replace(output_scale=own.y_scale)

    def step_sizes(self, scales: Scales) -> "LatentLQR":
        """Inside a policy that does not say that it `wraps` this one, only the readout moves."""
        linear, *others = self.encoder.readout
        sizes, readout = filled(self, 0.0), (relative_step(linear), *filled(others, 1.0))
        return changed(sizes, encoder=changed(sizes.encoder, readout=readout))

    def parametrization(self, whole: Policy, design: LocalDesign) -> ActionParametrization:
        if self.encoder.training_obstacle:
            raise InputError(self.encoder.training_obstacle)
        return ActionParametrization.of(whole, design)

    def pretraining(self, whole: Policy, task: Task) -> Pretraining | None:
        if self.extractor is not None and whole is not self:
            raise InputError("A wrapper cannot be trained on pixels. Train the latent LQR alone.")
        return None if self.extractor is None else pretraining_for(self, self.extractor, task)

    def prepared(self) -> "LatentLQR":
        return changed(self, model=self.model.solved())

    def last_input(self, state: LatentState) -> Array:
        return state.u

    def replace(self, *, dt: float) -> Policy:
        """The same law at another sample time, if the encoder has no memory of past samples."""
        if not self.encoder.memoryless:
            return super().replace(dt=dt)
        dt = checks.number(dt, "dt")
        integral = dataclasses.replace(self.integral, rows=self.integral.rows * dt / self.dt)
        return changed(self, scaling=self.scaling.retimed(dt), integral=integral)

    def latent(self, state: LatentState) -> Float[Array, " z"]:
        """The z behind the last action."""
        return state.z

    @precise
    def predict_cost(
        self, z: ArrayLike, inputs: ArrayLike, reference: ArrayLike | None = None
    ) -> Float[Array, " steps"]:
        """The stage costs that the model expects for these plant inputs, the first applied at z."""
        if self.dt != self.model_dt:
            raise InputError(
                f"This policy was retimed; its model predicts only at {self.model_dt:g} s."
            )
        (size, m), rows = self.model.B.shape, checks.real(inputs, "inputs")
        if rows.ndim != 2 or rows.shape[1] != m:
            raise InputError(f"`inputs` must have shape (steps, {m}), not {rows.shape}.")
        wanted = None if reference is None else checks.real(reference, "reference")
        return _predict_cost(self, checks.vector(z, size, "z"), rows, wanted)

    def model_inputs(self, inputs: Array, reference: Array | None) -> Array:
        """Plant inputs as the latent model takes them."""
        scaling = self.scaling
        reference = None if reference is None else self.sensed(reference, "reference")
        holding = scaling.deviation_of(scaling.goal.y.astype(inputs.dtype), reference).holding
        return jax.vmap(lambda u: scaling.scaled_input(scaling.limit(u)) - holding)(inputs)

    def __repr__(self) -> str:
        outputs = self.scaling.outputs if len(self.goal.y) <= WIDE else len(self.goal.y)
        return (
            f"LatentLQR({type(self.encoder).__name__}, latent={self.model.A.shape[-1]}, "
            f"integrals={self.integral.size}, dt={self.dt:g}, outputs={outputs}, "
            f"inputs={self.scaling.inputs})"
        )


def _step(
    policy: LatentLQR,
    model: LatentModel,
    state: LatentState,
    y: Array,
    reference: Array | None,
    applied: Array | None,
) -> tuple[LatentState, Array]:
    scaling = policy.scaling
    encoder, model, state = cast((policy.encoder, model, state), y.dtype)
    seen = scaling.deviation_of(y, reference)
    last = state.u if applied is None else applied.astype(y.dtype).reshape(state.u.shape)
    last = scaling.scaled_input(last) - seen.holding
    # z is measured from the reference, so it moves when that does.
    before = state.z + encoder.guess(state.shift - seen.shift)
    now = EncoderInput(y, seen, state.integral, last, model.A @ before + model.B @ last)
    memory, features = encoder.features(scaling, state.memory, now)
    assert model.gain is not None
    pairs = list(zip(encoder.readout, (*features, state.integral), strict=False))
    z = sum(part @ feature for part, feature in pairs)
    # K z, grouped so that a rollout that does not need z itself never forms it.
    action = sum(product(model.gain, part) @ feature for part, feature in pairs)
    wanted = scaling.wanted_input(seen.holding - action)
    u = policy.limited(wanted)
    cut = excess(wanted, scaling.low, scaling.high)
    integral = policy.integral.update(state.integral, seen.error, cut, policy.restraint)
    return LatentState(jnp.asarray(z), memory, integral, u, seen.shift), u


_compiled_step = jit(_step)


@jit
def _predict_cost(policy: LatentLQR, z: Array, inputs: Array, reference: Array | None) -> Array:
    inputs = policy.model_inputs(inputs.astype(z.dtype), reference)
    return cast(policy.model, z.dtype).predict(z, inputs)[1] * policy.cost_scale


def shows_pictures(task: Task) -> bool:
    if not isinstance(task, Task) or task.references is not None:
        return False
    return len(task.plant.outputs) > max(WIDE, 8 * len(task.plant.states))


def _default_encoder(design: LocalDesign) -> encoders.Static | encoders.Window | encoders.Observer:
    model = design.model
    sizes = np.linalg.svd(model.C, compute_uv=False)
    sees_all = len(sizes) == len(model.A) and sizes[-1] > max(1e-3, 50 * model.sensor.max() ** 0.5)
    if sees_all and design.shifts is not None and not model.holding.any():
        # A load that moves the state alone looks like an error. Changes tell the two apart.
        return encoders.Window(2)
    return encoders.Static() if sees_all else encoders.Observer()


def _with_offsets(
    model: LatentModel, task: Task, design: LocalDesign, embed: np.ndarray
) -> LatentModel:
    """The model with the cost's value and slope at the goal."""
    local, n = design.model, len(task.goal.x)
    q = np.linalg.pinv(embed)[:n].T @ local.slope[:n]
    r = local.slope[len(local.A) :]
    return dataclasses.replace(model, q=q, r=r, c=np.asarray(local.level))


def _from_function(
    function: Callable[..., ArrayLike], scaling: Scaling, design: LocalDesign, latent: int | None
) -> tuple[encoders.FunctionEncoder, np.ndarray]:
    """The encoder for a user's function, and its linearisation as a map of the design's state."""
    shape = None if latent is None else (checks.count(latent, "latent"),)
    own = UserFunction.of(function, "encoder", [scaling.goal.y], shape)
    with jax.enable_x64(True):
        slope = np.asarray(jax.jacfwd(lambda y: own(y, dtype=float))(scaling.goal.y))
    of_state, count = slope * scaling.y_scale @ design.model.C, len(design.integrated)
    size = np.linalg.norm(of_state, 2)
    if not 0 < size < np.inf:
        raise InputError("`encoder` must respond to the output at the goal, with a finite slope.")
    scale = np.concatenate([np.full(len(slope), 1 / size), np.ones(count)])
    embed = np.block(
        [
            [of_state / size, np.zeros((len(slope), count))],
            [np.zeros((count, of_state.shape[1])), np.eye(count)],
        ]
    )
    return encoders.FunctionEncoder(own, readout=(np.diag(scale),)), embed
