"""The encoders of a latent LQR, and the base class for your own.

Each is a linear estimate of the plant's state, plus a network behind a gate that closes at the
goal to fourth order. The goal therefore encodes to z = 0 whatever the network has learned, and
the loop's linearisation there depends on the linear part alone.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import PyTree

from ... import tuning
from ...design.local_design import LocalDesign, equilibria, filter_gain, sensor_variances
from ...errors import InputError
from ...model.signals import WIDE
from ...runtime import checks
from ...runtime.arrays import Array
from ...runtime.registry import stored
from ...runtime.trees import changed, filled
from ...runtime.user_code.function import UserFunction
from ..network import Trunk
from ..scaling import Scaling
from ..vision.extractor import FeatureExtractor
from ..vision.surrogate import Surrogate
from .encoder import Encoder, EncoderDesign, EncoderInput, relative_step

__all__ = ["Encoder", "Image", "Observer", "Static", "Window"]

Features = tuple[PyTree, tuple[Array, ...]]


class Estimate(NamedTuple):
    """`matrix` maps some linear inputs to the design's state, and `error` to the output's error.

    `steady` maps a constant (y, u) to those inputs. The two are None where no goal moves.
    """

    matrix: np.ndarray
    error: np.ndarray | None = None
    steady: np.ndarray | None = None
    is_recursive: bool = False


@stored("Blend", added=("order", "evidence"), metric="gauge", fade="narrowness")
class GatedNetwork(eqx.Module):
    """The network of an encoder, and how it takes over from the linear part away from the goal."""

    trunk: Trunk
    metric: Array
    """From the linear part's inputs to a vector of length 1 where the local LQR saturates."""
    fade: Array
    """The inverse of the length beyond which the linear part fades; 0 keeps it everywhere."""
    order: int | None = eqx.field(static=True, default=4)
    """The power of that length with which the gate opens. None, in format 1, is 2."""
    evidence: Array | None = None
    """As `metric`, but from the output's error and change. An observer's gate opens only as far as
    these bear it out: its network moves its estimate, and could hold the gate open for ever."""

    def __call__(self, now: EncoderInput, linear: Array, context: Array) -> tuple[Array, Array]:
        """The linear part's inputs, faded, and the hidden features, gated."""
        seen = now.deviation
        distance = jnp.sum((self.metric @ linear) ** 2)
        kept = 1 / (1 + (self.fade**2 * distance) ** 2)
        if self.evidence is not None:
            shown = jnp.concatenate([seen.error, context[: len(seen.error)]])
            shown = jnp.sum((self.evidence @ shown) ** 2)
            distance = distance * shown / (distance + shown + 1e-6)
        if now.integral.size:  # With integral action the network may shift other set points too.
            distance += jnp.sum(seen.set_point**2)
        inputs = jnp.concatenate([seen.smooth, context, now.integral, seen.set_point])
        opening = distance ** ((self.order or 2) // 2)
        return kept * linear, self.trunk(inputs) * (opening / (opening + 1))


class GatedEncoder(Encoder):
    """`rates` bring each output's change in one sample to a size near 1."""

    network: GatedNetwork
    rates: tuple[float, ...] = eqx.field(static=True)
    is_gated = True

    @abc.abstractmethod
    def estimate(self, context: EncoderDesign) -> Estimate:
        """The linear part that this design calls for."""

    def redesigned(self, context: EncoderDesign, fresh: bool) -> Self:
        linear, metric, evidence = _linear_parts(context, self.estimate(context))
        gate = {"metric": metric, "evidence": None if self.network.evidence is None else evidence}
        network = changed(self.network, **gate) if fresh else self.network
        return changed(self, readout=(linear, *self.readout[1:]), network=network)

    def widened(self, factor: float) -> Self:
        own = self.network
        metric, evidence = jax.tree.map(lambda a: a / factor, (own.metric, own.evidence))
        return changed(
            self, network=changed(own, metric=metric, evidence=evidence, fade=own.fade * factor)
        )

    def faded(self, fade: float) -> Self:
        if self.network.fade:
            return self
        return changed(self, network=changed(self.network, fade=np.asarray(fade, float)))

    def step_sizes(self, design: LocalDesign, local: float) -> Self:
        fade = tuning.FADE_STEP * np.abs(self.network.fade)
        return changed(super().step_sizes(design, local), network=self._sizes(1.0, fade))

    def prediction_step_sizes(self) -> Self:
        network = self._sizes(tuning.FEATURE_STEP, np.zeros(()))
        return changed(super().prediction_step_sizes(), network=network)

    def _sizes(self, trunk: float, fade: Array) -> GatedNetwork:
        return changed(
            filled(self.network, 0.0), trunk=filled(self.network.trunk, trunk), fade=fade
        )


def _linear_parts(
    context: EncoderDesign, estimate: Estimate
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The linear part's readout for this estimate of the state, and the gate's metric and evidence.

    The gate opens where a linear law stops being right: at the largest level set of the cost-to-go
    in which no input saturates and the plant is nearly linear. It stays shut at the goals that
    `vary` leads to, so that all of those have the linear law and its margins.
    """
    scaling, design, embed = context[:3]
    size, count = len(estimate.matrix), len(design.integrated)
    P, K = design.P[:size, :size], design.K[:, :size]
    P = P + 1e-6 * np.trace(P) * np.eye(size) + 1e-12
    room = np.minimum(scaling.high - scaling.goal.u, scaling.goal.u - scaling.low) / scaling.u_scale
    reach = np.diag(K @ np.linalg.solve(P, K.T)) + 1e-300
    radius = min(np.sqrt(np.min(room**2 / reach) / np.trace(P)), design.linear_range / 2)
    radius = np.clip(radius, *tuning.GATE_RADII)
    of_state, C = np.linalg.cholesky(P / np.trace(P)).T / radius, design.model.C
    metric, evidence = of_state @ estimate.matrix, None
    if estimate.is_recursive and len(C) <= WIDE:
        parts = of_state @ np.linalg.pinv(C, 1e-6), np.eye(len(C)) / radius
        evidence = tuning.GATE_EVIDENCE * np.asarray(scipy.linalg.block_diag(*parts))
    if design.shifts is not None and estimate.error is not None and estimate.steady is not None:
        # An estimate can look like a load's. The error of an output that is integrated cannot.
        errors = design.integrated / np.linalg.norm(design.integrated, axis=1, keepdims=True)
        metric = np.vstack([metric, errors @ estimate.error / (radius * size**0.5)])
        directions, sizes, _ = np.linalg.svd(metric @ estimate.steady @ design.shifts.T, False)
        moved = directions[:, sizes > tuning.GATE_SHUT * len(design.shifts) ** 0.5]
        _, sizes, axes = np.linalg.svd(metric - moved @ (moved.T @ metric), False)
        metric = (sizes[:, None] * axes)[:size]
        metric = np.pad(metric, ((0, size - len(metric)), (0, 0)))
    readout = embed @ np.asarray(scipy.linalg.block_diag(estimate.matrix, np.eye(count)))
    return readout, np.pad(metric, ((0, 0), (0, count))), evidence


def _gated_parts(context: EncoderDesign, estimate: Estimate, extra: int) -> dict[str, PyTree]:
    """The fields of a `GatedEncoder` with this linear estimate and so many `extra` inputs."""
    scaling, design, embed, _, hidden, rng = context
    inputs = scaling.smooth_size + extra + len(design.integrated) + len(scaling.set_points)
    spare = np.eye(len(embed)) - embed @ np.linalg.pinv(embed)
    top = spare @ rng.normal(0, 0.01, (len(embed), hidden[-1]))
    linear, metric, evidence = _linear_parts(context, estimate)
    network = GatedNetwork(Trunk(inputs, hidden, rng), metric, np.zeros(()), evidence=evidence)
    return {"readout": (linear, top), "network": network, "rates": tuple(_rates(design).tolist())}


def _rates(design: LocalDesign) -> np.ndarray:
    model = design.model
    size = np.linalg.norm(model.C @ np.hstack([model.A - np.eye(len(model.A)), model.B]), axis=1)
    return 1 / np.where(size > 1e-9, size, design.pace)


@stored("WindowEncoder", network="blend")
class WindowEncoder(GatedEncoder):
    """z from the present error, and the `past` changes of the output and inputs."""

    past: int = eqx.field(static=True)

    @property
    def memoryless(self) -> bool:
        return not self.past

    def estimate(self, context: EncoderDesign) -> Estimate:
        return _window_estimate(context, self.past, np.array(self.rates))

    def init(self, scaling: Scaling, y: Array) -> PyTree:
        if not self.past:
            return ()
        return y, jnp.zeros((self.past - 1, len(y) + len(scaling.u_scale)), y.dtype)

    def features(self, scaling: Scaling, memory: PyTree, now: EncoderInput) -> Features:
        changes = inputs = jnp.zeros(0, now.y.dtype)
        if self.past:
            change = scaling.difference(now.y, memory[0]) * np.asarray(self.rates, now.y.dtype)
            rows = jnp.concatenate([jnp.concatenate([change, now.last_input])[None], memory[1]])
            memory = (now.y, rows[:-1])
            changes, inputs = (part.ravel() for part in jnp.split(rows, [len(change)], axis=1))
        linear = jnp.concatenate([now.deviation.error, changes, inputs, now.integral])
        return memory, self.network(now, linear, jnp.concatenate([changes, inputs]))


@stored("ObserverEncoder", network="blend", steady="at_rest")
class ObserverEncoder(GatedEncoder):
    """`z = L(A z + B u, y)`. Its linear part starts as the Kalman filter."""

    steady: Array
    uses_prior = True

    def init(self, scaling: Scaling, y: Array) -> Array:
        return y

    def estimate(self, context: EncoderDesign) -> Estimate:
        return _kalman_estimate(context)

    def guess(self, offset: Array) -> Array:
        return self.steady @ offset

    def features(self, scaling: Scaling, memory: Array, now: EncoderInput) -> Features:
        change = scaling.difference(now.y, memory) * np.asarray(self.rates, now.y.dtype)
        context = jnp.concatenate([change, 0.3 * jnp.tanh(now.prior), now.last_input])
        linear = jnp.concatenate([now.prior, now.deviation.error, now.integral])
        return now.y, self.network(now, linear, context)

    def step_sizes(self, design: LocalDesign, local: float) -> Self:
        sizes, linear = super().step_sizes(design, local), self.readout[0]
        of_plant = (np.arange(len(linear)) < len(design.model.A))[:, None]
        linear = local * design.pace * tuning.OBSERVER_STEP * of_plant * relative_step(linear)
        return changed(sizes, readout=(linear, *sizes.readout[1:]))


@stored("ImageEncoder", network="blend", extractor="lens")
class ImageEncoder(WindowEncoder):
    """A window of an extractor's readings. Its policy's scaling is that of the readings too."""

    extractor: FeatureExtractor

    @staticmethod
    def of(window: Encoder, extractor: FeatureExtractor | None) -> WindowEncoder:
        """That window behind this extractor, or behind none."""
        assert isinstance(window, WindowEncoder)
        parts, readout = (window.network, window.rates, window.past), window.readout
        if extractor is None:
            return WindowEncoder(*parts, readout=readout)
        return ImageEncoder(*parts, extractor, readout=readout)

    def front_end(self) -> FeatureExtractor:
        return self.extractor

    def step_sizes(self, design: LocalDesign, local: float) -> Self:
        return changed(super().step_sizes(design, local), extractor=self.extractor.step_sizes())

    def prediction_step_sizes(self) -> Self:
        return changed(super().prediction_step_sizes(), extractor=filled(self.extractor, 0.0))


@stored("FunctionEncoder")
class FunctionEncoder(Encoder):
    """z from a user's function of the raw output, less its value at the wanted output."""

    function: UserFunction
    memoryless = True

    def features(self, scaling: Scaling, memory: PyTree, now: EncoderInput) -> Features:
        dtype = now.y.dtype
        wanted = scaling.goal.y.astype(dtype) + now.deviation.shift * scaling.y_scale.astype(dtype)
        code = self.function(now.y, dtype=dtype) - self.function(wanted, dtype=dtype)
        return memory, (jnp.concatenate([code, now.integral]),)


@dataclass(frozen=True)
class Window:
    """Encode the last `length` outputs, and the inputs between them."""

    length: int

    def __post_init__(self) -> None:
        checks.count(self.length, "length")

    def build(self, context: EncoderDesign) -> WindowEncoder:
        model, past = context.design.model, self.length - 1
        (p, _), m = model.C.shape, model.B.shape[1]
        estimate = _window_estimate(context, past, _rates(context.design))
        return WindowEncoder(**_gated_parts(context, estimate, past * (p + m)), past=past)


def _window_estimate(context: EncoderDesign, past: int, rates: np.ndarray) -> Estimate:
    """The Kalman filter, started with no knowledge, as a map of (error, changes, inputs)."""
    model = context.design.model
    A, B, C = model.A, model.B, model.C
    (p, size), m = C.shape, B.shape[1]
    if not past:
        if context.design.shifts is None:
            return Estimate(np.linalg.pinv(C, 1e-6))
        return Estimate(np.linalg.pinv(C, 1e-6), np.eye(p), np.eye(p, p + m))
    W, V = filter_gain(context.design, context.horizon)[0], np.diag(sensor_variances(model))
    error, changes, inputs = np.split(np.eye(p + past * (p + m)), [p, p + past * p])
    changes = changes.reshape(past, p, -1) / rates[:, None]
    estimate, spread = np.zeros((size, error.shape[1])), 100 * np.eye(size)
    for age in range(past, -1, -1):
        gain = np.linalg.solve(C @ spread @ C.T + V, C @ spread).T
        estimate = estimate + gain @ (error - changes[:age].sum(0) - C @ estimate)
        spread = spread - gain @ C @ spread
        if age:
            estimate = A @ estimate + B @ inputs.reshape(past, m, -1)[age - 1]
            spread = A @ spread @ A.T + W
    return Estimate(estimate, error, np.hstack([error.T, inputs.reshape(past, m, -1).sum(0).T]))


@dataclass(frozen=True)
class Static:
    """Encode the present output alone."""

    def build(self, context: EncoderDesign) -> WindowEncoder:
        return Window(1).build(context)


def _kalman_estimate(context: EncoderDesign) -> Estimate:
    """The Kalman filter's correction, as a map of (prior, error)."""
    model, embed = context.design.model, context.embed
    gain = filter_gain(context.design, context.horizon)[1]
    (size, p), kept = gain.shape, np.eye(len(gain)) - gain @ model.C
    matrix = np.hstack([kept @ np.linalg.pinv(embed)[:size], gain])
    if context.design.shifts is None:
        return Estimate(matrix, is_recursive=True)
    prior = np.linalg.solve(np.eye(size) - model.A @ kept, np.hstack([model.A @ gain, model.B]))
    steady = np.vstack([embed[:, :size] @ prior, np.eye(p, prior.shape[1])])
    return Estimate(matrix, np.eye(p, len(embed) + p, len(embed)), steady, True)


@dataclass(frozen=True)
class Observer:
    """Correct the latent model's own prediction with each new output."""

    def build(self, context: EncoderDesign) -> ObserverEncoder:
        model, embed = context.design.model, context.embed
        (p, size), m = model.C.shape, model.B.shape[1]
        along, outputs = equilibria(model)
        still = along[:size] @ np.linalg.pinv(outputs, 1e-6)
        still = still if np.abs(still).max(initial=0) < 10 else np.zeros_like(still)
        back = np.linalg.pinv(model.C, 1e-6)
        steady = embed[:, :size] @ (still + (back - back @ model.C @ still))
        parts = _gated_parts(context, _kalman_estimate(context), p + len(embed) + m)
        return ObserverEncoder(**parts, steady=steady)


@dataclass(frozen=True)
class Image:
    """Reduce each picture to a few readings with a network, and encode a `Window` of those.

    Args:
        shape: the picture's, only to be checked against the plant. Pixels may come in any order.
        frames: the window's length. By default one more than it takes to tell the state.
        hidden: the widths of that network's hidden layers.
    """

    shape: Sequence[int] | None = None
    _: KW_ONLY
    frames: int | None = None
    hidden: Sequence[int] = (48, 48)

    def __post_init__(self) -> None:
        if self.frames is not None:
            checks.count(self.frames, "frames")
        for name, sizes in (("hidden", self.hidden), ("shape", self.shape or (1,))):
            if not isinstance(sizes, Sequence) or not sizes:
                raise InputError(f"`{name}` must be sizes, such as (32, 32), not {sizes!r}.")
            for size in sizes:
                checks.count(size, name)

    def parts(
        self, surrogate: Surrogate, rng: np.random.Generator
    ) -> tuple[FeatureExtractor, Window]:
        """A new extractor, and the encoder for its readings."""
        pixels = len(surrogate.slope)
        if self.shape and math.prod(self.shape) != pixels:
            raise InputError(
                f"`shape` = {tuple(self.shape)} makes {math.prod(self.shape)} pixels, but the "
                f"plant has {pixels} outputs."
            )
        order = np.sum(~surrogate.distractors) + surrogate.task.plant.signals.held
        frames = self.frames or math.ceil(order / len(surrogate.rows)) + 1
        return FeatureExtractor.of(surrogate, self.hidden, rng), Window(frames)
