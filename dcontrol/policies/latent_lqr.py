"""The latent LQR: an encoder, a linear model of what it encodes, and that model's Riccati gain."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .. import checks
from ..design.local_design import LocalDesign, local_design
from ..eager import Array, cast, default_float, is_concrete, jit, precise
from ..errors import InputError
from ..io.archive import stored
from ..linear.dense import module, product, solve
from ..model.function import UserFunction
from ..model.policy import Goal, changed
from ..model.signals import WIDE, excess
from ..model.task import Task
from . import encoders, latent_model
from .frame import Frame, Framed
from .integral import IntegralAction
from .latent_model import LatentModel
from .lens import Lens
from .sketch import Sketch

_SPARE = 12
"""Latent coordinates beyond the plant's own, for what is nonlinear in its dynamics and cost."""


class LatentState(NamedTuple):
    z: Array
    memory: Any
    integral: Array
    u: Array
    shift: Array


@stored
class LatentLQR(Framed):
    """`u = u_goal - K z`, limited, with `z` from an encoder and `K` the LQR gain of (A, B, Q, R).

    A new one is the LQR of the plant's linearisation at the goal, behind a state estimate.

    Args:
        latent: the size of z. By default the plant's order plus 12.
        encoder: `encoders.Static()`, `Window(length)`, `Observer()` or `Image()`, or a function
            or Equinox module `y -> z`. By default Image for many outputs of a few states, Static
            if the output gives the state, else Observer.
        integral: integral action. By default on where the holding input moves between episodes.
        hidden: the widths of the encoder's hidden layers.
    """

    encoder: encoders.Encoder
    model: LatentModel
    frame: Frame = eqx.field(static=True)
    integral: IntegralAction = eqx.field(static=True)
    cost_scale: float = eqx.field(static=True)
    model_dt: float = eqx.field(static=True)

    def __init__(
        self,
        task: Task,
        *,
        latent: int | None = None,
        encoder: Any = None,
        integral: bool | None = None,
        hidden: Sequence[int] = (48, 48),
        seed: int = 0,
    ) -> None:
        rng, lens = np.random.default_rng(checks.count(seed, "seed", least=0)), None
        encoder = encoders.Image() if encoder is None and shows_pictures(task) else encoder
        if isinstance(encoder, encoders.Image):
            sketch = Sketch.of(task)
            task, (lens, encoder) = sketch.task, encoder.parts(sketch, rng)
        design = local_design(task, integral)
        self.frame, self.integral = Frame.of(task, design), IntegralAction.of(design)
        self.cost_scale, self.model_dt = design.model.cost_scale, task.plant.dt
        encoder = _default_encoder(design) if encoder is None else encoder
        if hasattr(encoder, "build"):
            size = len(design.A) + _SPARE if latent is None else checks.count(latent, "latent")
            embed = latent_model.embedding(design, size)
            widths = tuple(checks.count(width, "hidden") for width in hidden)
            built = encoder.build(
                encoders.Setting(self.frame, design, embed, task.horizon, widths, rng)
            )
        else:
            built, embed = _from_function(encoder, self.frame, design, latent)
        model = _with_offsets(latent_model.from_design(design, embed, rng), task, design, embed)
        # A cross term in the cost, or a small z, makes K differ from the design's.
        wanted = design.K @ np.linalg.pinv(embed)
        built = with_actions(built, model.solved().gain, [wanted @ p for p in built.readout])
        built = built if lens is None else encoders.ImageEncoder.of(built, lens)
        self.encoder, self.model = jax.tree.map(jnp.asarray, cast((built, model), default_float()))

    @property
    def lens(self) -> Lens | None:
        """What turns a picture into the few outputs that the frame and the encoder work on."""
        return self.encoder.lens if isinstance(self.encoder, encoders.ImageEncoder) else None

    @property
    def goal(self) -> Goal:
        return self.frame.goal if self.lens is None else self.lens.camera.goal

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.frame.outputs if self.lens is None else self.lens.camera.outputs

    @property
    def angles(self) -> np.ndarray:
        return self.frame.angles if self.lens is None else np.zeros(len(self.goal.y), bool)

    def sensed(self, y: Any, name: str = "y") -> Array:
        """An output, checked, as the frame takes it."""
        return self.frame.measurement(y, name) if self.lens is None else self.lens.read(y, name)

    def with_lens(self, lens: Lens | None) -> "LatentLQR":
        """The same law behind another lens, or on the readings themselves."""
        if lens is self.lens:
            return self
        return changed(self, encoder=encoders.ImageEncoder.of(self.encoder, lens))

    def _plain(self) -> LatentModel:
        return cast(self.model, np.float64) if is_concrete(self.model) else self.model

    @property
    def A(self) -> Float[Array, "z z"]:
        return self._plain().A

    @property
    def B(self) -> Float[Array, "z m"]:
        """For the input's deviation from the one that holds the goal, in the plant's units."""
        return self._plain().B / self.frame.u_scale[None]

    @property
    def Q(self) -> Float[Array, "z z"]:
        return self._plain().weights()[0] * self.cost_scale

    @property
    def R(self) -> Float[Array, "m m"]:
        scale = self.frame.u_scale
        return self._plain().weights()[1] * (self.cost_scale / np.outer(scale, scale))

    @property
    def K(self) -> Float[Array, "m z"]:
        return self.model.solved().gain * self.frame.u_scale[:, None]

    def init(self, y: Any) -> LatentState:
        y = self.sensed(y)
        encoder = cast(self.encoder, y.dtype)
        return LatentState(
            encoder.guess(self.frame.see(y, None).error),
            encoder.init(self.frame, y),
            jnp.zeros(self.integral.size, y.dtype),
            self.frame.resting_input(y.dtype),
            jnp.zeros_like(y),
        )

    def control_law(
        self, state: LatentState, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[LatentState, Array]:
        reference = None if reference is None else self.sensed(reference, "reference")
        return _step(self, self.model.solved(), state, self.sensed(y), reference, applied)

    def last_input(self, state: LatentState) -> Array:
        return state.u

    def replace(self, *, dt: float) -> "LatentLQR":
        """The same law at another sample time, if the encoder has no memory of past samples."""
        if not self.encoder.memoryless:
            return super().replace(dt=dt)
        dt = checks.number(dt, "dt")
        integral = dataclasses.replace(self.integral, rows=self.integral.rows * dt / self.dt)
        return changed(self, frame=self.frame.retimed(dt), integral=integral)

    def latent(self, state: LatentState) -> Float[Array, " z"]:
        """The z behind the last action."""
        return state.z

    @precise
    def predict_cost(self, z: Any, inputs: Any, reference: Any = None) -> Float[Array, " steps"]:
        """The stage costs that the model expects for these plant inputs, the first applied at z."""
        if self.dt != self.model_dt:
            raise InputError(
                f"This policy was retimed; its model predicts only at {self.model_dt:g} s."
            )
        z, inputs = checks.vector(z, len(self.model.A), "z"), checks.real(inputs, "inputs")
        if inputs.ndim != 2 or inputs.shape[1] != len(self.frame.u_scale):
            raise InputError(
                f"`inputs` must have shape (steps, {len(self.frame.u_scale)}), not {inputs.shape}."
            )
        reference = None if reference is None else checks.real(reference, "reference")
        return _predict_cost(self, z, inputs, reference)

    def model_inputs(self, inputs: Array, reference: Any) -> Array:
        """Plant inputs as the latent model takes them."""
        frame = self.frame
        reference = None if reference is None else self.sensed(reference, "reference")
        holding = frame.see(frame.goal.y.astype(inputs.dtype), reference).holding
        return jax.vmap(lambda u: frame.deviation(frame.limit(u)) - holding)(inputs)

    def __repr__(self) -> str:
        outputs = self.frame.outputs if len(self.goal.y) <= WIDE else len(self.goal.y)
        return (
            f"LatentLQR({type(self.encoder).__name__}, latent={self.model.A.shape[-1]}, "
            f"integrals={self.integral.size}, dt={self.dt:g}, outputs={outputs}, "
            f"inputs={self.frame.inputs})"
        )


@jit
def _step(
    policy: LatentLQR, model: Any, state: LatentState, y: Array, reference: Any, applied: Any
) -> tuple[LatentState, Array]:
    frame = policy.frame
    encoder, model, state = cast((policy.encoder, model, state), y.dtype)
    seen = frame.see(y, reference)
    last = state.u if applied is None else applied.astype(y.dtype).reshape(state.u.shape)
    last = frame.deviation(last) - seen.holding
    # z is measured from the reference, so it moves when that does.
    before = state.z + encoder.guess(state.shift - seen.shift)
    now = encoders.Evidence(y, seen, state.integral, last, model.A @ before + model.B @ last)
    memory, features = encoder.features(frame, state.memory, now)
    pairs = list(zip(encoder.readout, features, strict=True))
    z = sum(part @ feature for part, feature in pairs)
    # K z, grouped so that a rollout that does not need z itself never forms it.
    action = sum(product(model.gain, part) @ feature for part, feature in pairs)
    wanted = frame.wanted_input(seen.holding - action)
    u = frame.limit(wanted)
    integral = policy.integral.update(
        state.integral, seen.error, excess(wanted, frame.low, frame.high)
    )
    return LatentState(jnp.asarray(z), memory, integral, u, seen.shift), u


@jit
def _predict_cost(policy: LatentLQR, z: Array, inputs: Array, reference: Any) -> Array:
    inputs = policy.model_inputs(inputs.astype(z.dtype), reference)
    return cast(policy.model, z.dtype).predict(z, inputs)[1] * policy.cost_scale


def with_actions(encoder: encoders.Encoder, gain: Any, actions: Sequence[Any]) -> Any:
    """The nearest encoder for which `gain @ readout[i]` is `actions[i]`."""
    xp = module(gain, *actions)
    gram = product(gain, gain.T)
    slack = 10 * np.finfo(gram.dtype).eps * xp.trace(gram) + np.finfo(gram.dtype).tiny
    back = solve(gram + slack * np.eye(len(gram), dtype=gram.dtype), gain).T
    readout = tuple(
        part + product(back, action - product(gain, part))
        for part, action in zip(encoder.readout, actions, strict=True)
    )
    return dataclasses.replace(encoder, readout=readout)


def shows_pictures(task: Any) -> bool:
    if not isinstance(task, Task) or task.references is not None:
        return False
    return len(task.plant.outputs) > max(WIDE, 8 * len(task.plant.states))


def _default_encoder(design: LocalDesign) -> Any:
    model = design.model
    sizes = np.linalg.svd(model.C, compute_uv=False)
    sees_all = len(sizes) == len(model.A) and sizes[-1] > max(1e-3, 50 * model.sensor.max() ** 0.5)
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
    function: Any, frame: Frame, design: LocalDesign, latent: int | None
) -> tuple[encoders.FunctionEncoder, np.ndarray]:
    """The encoder for a user's function, and its linearisation as a map of the design's state."""
    shape = None if latent is None else (checks.count(latent, "latent"),)
    own = UserFunction.of(function, "encoder", [frame.goal.y], shape)
    with jax.enable_x64(True):
        slope = np.asarray(jax.jacfwd(lambda y: own(y, dtype=float))(frame.goal.y))
    of_state, count = slope * frame.y_scale @ design.model.C, len(design.integrated)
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
    return encoders.FunctionEncoder((np.diag(scale),), own), embed
