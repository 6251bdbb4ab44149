"""Encoders: from what a policy has measured and done to its latent state z.

Each is a linear estimate of the plant's state, plus a network behind a gate that closes at the
goal to second order. The goal therefore encodes to z = 0 whatever the network has learned, and
the loop's linearisation there depends on the linear part alone.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from .. import checks
from ..design.local_design import LocalDesign, equilibria, filter_gain, filter_noise
from ..eager import Array
from ..errors import InputError
from ..io.archive import stored
from ..model.function import UserFunction
from .frame import Frame, Seen
from .lens import Lens
from .network import Trunk
from .sketch import Sketch

__all__ = ["Image", "Observer", "Static", "Window"]


class Evidence(NamedTuple):
    """All that an encoder may use at one sample. All but `y` is scaled."""

    y: Array
    seen: Seen
    integral: Array
    last_input: Array
    prior: Array
    """The latent model's prediction `A z + B u` from the last sample."""


class Encoder(eqx.Module):
    """`z = readout[0] @ a + readout[1] @ b + ...`, for features a, b, ... of the evidence."""

    readout: eqx.AbstractVar[tuple[Array, ...]]

    @property
    def memoryless(self) -> bool:
        return True

    def init(self, frame: Frame, y: Array) -> Any:
        """The memory before the first sample."""
        return ()

    def guess(self, offset: Array) -> Array:
        """The z of a plant at rest whose output is off by `offset`, where the encoder needs one."""
        return jnp.zeros(len(self.readout[0]), offset.dtype)

    @abc.abstractmethod
    def features(self, frame: Frame, memory: Any, now: Evidence) -> tuple[Any, tuple[Array, ...]]:
        """The next memory, and the vectors that the readout applies to."""


@stored
class Blend(eqx.Module):
    """The network of an encoder, and how it takes over from the linear part away from the goal."""

    trunk: Trunk
    gauge: Array
    """From the linear part's inputs to a vector of length 1 where the local LQR saturates."""
    narrowness: Array
    """The inverse of the length beyond which the linear part fades; 0 keeps it everywhere."""

    def __call__(self, now: Evidence, linear: Array, context: Array) -> tuple[Array, Array]:
        """The linear part's inputs, faded, and the hidden features, gated."""
        seen = now.seen
        distance = jnp.sum((self.gauge @ linear) ** 2)
        kept = 1 / (1 + (self.narrowness**2 * distance) ** 2)
        if now.integral.size:  # With integral action the network may shift other set points too.
            distance += jnp.sum(seen.set_point**2)
        inputs = jnp.concatenate([seen.smooth, context, now.integral, seen.set_point])
        return kept * linear, self.trunk(inputs) * (distance / (distance + 1))


class Setting(NamedTuple):
    """What an encoder is built from. `embed` maps the design's state to z."""

    frame: Frame
    design: LocalDesign
    embed: np.ndarray
    horizon: int
    hidden: tuple[int, ...]
    rng: np.random.Generator

    def parts(self, estimate: np.ndarray, context: int) -> tuple[Any, Blend]:
        """A readout and a network, given the linear estimate of the plant's state."""
        design, (size, _) = self.design, estimate.shape
        count = len(design.integrated)
        inputs = self.frame.smooth_size + context + count + len(self.frame.set_points)
        spare = np.eye(len(self.embed)) - self.embed @ np.linalg.pinv(self.embed)
        top = spare @ self.rng.normal(0, 0.01, (len(self.embed), self.hidden[-1]))
        # The range is the largest level set of the cost-to-go in which no input saturates.
        P, K = design.P[:size, :size], design.K[:, :size]
        P = P + 1e-6 * np.trace(P) * np.eye(size) + 1e-12
        frame = self.frame
        room = np.minimum(frame.high - frame.goal.u, frame.goal.u - frame.low) / frame.u_scale
        reach = np.diag(K @ np.linalg.solve(P, K.T)) + 1e-300
        level = np.clip(np.min(room**2 / reach), 1e-4 * np.trace(P), 1e-2 * np.trace(P))
        gauge = np.pad(np.linalg.cholesky(P / level).T @ estimate, ((0, 0), (0, count)))
        linear = self.embed @ np.asarray(scipy.linalg.block_diag(estimate, np.eye(count)))
        return (linear, top), Blend(Trunk(inputs, self.hidden, self.rng), gauge, np.zeros(()))

    @property
    def rates(self) -> np.ndarray:
        """The factors that bring each output's change in one sample to a size near 1."""
        model = self.design.model
        change = model.C @ np.hstack([model.A - np.eye(len(model.A)), model.B])
        size = np.linalg.norm(change, axis=1)
        return 1 / np.where(size > 1e-9, size, self.design.pace)


@stored
class WindowEncoder(Encoder):
    """z from the present error, and the last changes of the output and the last inputs."""

    readout: tuple[Array, ...]
    blend: Blend
    rates: tuple[float, ...] = eqx.field(static=True)
    past: int = eqx.field(static=True)

    @property
    def memoryless(self) -> bool:
        return not self.past

    def init(self, frame: Frame, y: Array) -> Any:
        if not self.past:
            return ()
        return y, jnp.zeros((self.past - 1, len(y) + len(frame.u_scale)), y.dtype)

    def features(self, frame: Frame, memory: Any, now: Evidence) -> tuple[Any, tuple[Array, ...]]:
        changes = inputs = jnp.zeros(0, now.y.dtype)
        if self.past:
            change = frame.difference(now.y, memory[0]) * np.asarray(self.rates, now.y.dtype)
            rows = jnp.concatenate([jnp.concatenate([change, now.last_input])[None], memory[1]])
            memory = (now.y, rows[:-1])
            changes, inputs = (part.ravel() for part in jnp.split(rows, [len(change)], axis=1))
        linear = jnp.concatenate([now.seen.error, changes, inputs, now.integral])
        return memory, self.blend(now, linear, jnp.concatenate([changes, inputs]))


@stored
class ObserverEncoder(Encoder):
    """`z = L(A z + B u, y)`. Its linear part starts as the Kalman filter."""

    readout: tuple[Array, ...]
    blend: Blend
    at_rest: Array
    rates: tuple[float, ...] = eqx.field(static=True)

    @property
    def memoryless(self) -> bool:
        return False

    def init(self, frame: Frame, y: Array) -> Any:
        return y

    def guess(self, offset: Array) -> Array:
        return self.at_rest @ offset

    def features(self, frame: Frame, memory: Any, now: Evidence) -> tuple[Any, tuple[Array, ...]]:
        change = frame.difference(now.y, memory) * np.asarray(self.rates, now.y.dtype)
        context = jnp.concatenate([change, 0.3 * jnp.tanh(now.prior), now.last_input])
        linear = jnp.concatenate([now.prior, now.seen.error, now.integral])
        return now.y, self.blend(now, linear, context)


@stored
class ImageEncoder(WindowEncoder):
    """A window of a lens's readings. Its policy's frame is that of the readings too."""

    lens: Lens

    @staticmethod
    def of(window: Any, lens: Lens | None) -> WindowEncoder:
        """That window behind this lens, or behind none."""
        parts = (window.readout, window.blend, window.rates, window.past)
        return WindowEncoder(*parts) if lens is None else ImageEncoder(*parts, lens)


@stored
class FunctionEncoder(Encoder):
    """z from a user's function of the raw output, less its value at the wanted output."""

    readout: tuple[Array, ...]
    function: UserFunction

    def features(self, frame: Frame, memory: Any, now: Evidence) -> tuple[Any, tuple[Array, ...]]:
        dtype = now.y.dtype
        wanted = frame.goal.y.astype(dtype) + now.seen.shift * frame.y_scale.astype(dtype)
        code = self.function(now.y, dtype=dtype) - self.function(wanted, dtype=dtype)
        return memory, (jnp.concatenate([code, now.integral]),)


@dataclass(frozen=True)
class Window:
    """Encode the last `length` outputs, and the inputs between them."""

    length: int

    def __post_init__(self) -> None:
        checks.count(self.length, "length")

    def build(self, setting: Setting) -> WindowEncoder:
        model, past = setting.design.model, self.length - 1
        (p, _), m = model.C.shape, model.B.shape[1]
        estimate = np.linalg.pinv(model.C, 1e-6) if not past else _window_estimate(setting, past)
        return WindowEncoder(
            *setting.parts(estimate, past * (p + m)), tuple(setting.rates.tolist()), past
        )


def _window_estimate(setting: Setting, past: int) -> np.ndarray:
    """The Kalman filter, started with no knowledge, as a map of (error, changes, inputs)."""
    model = setting.design.model
    A, B, C = model.A, model.B, model.C
    (p, size), m = C.shape, B.shape[1]
    W, V, _ = filter_noise(setting.design, setting.horizon)
    error, changes, inputs = np.split(np.eye(p + past * (p + m)), [p, p + past * p])
    changes = changes.reshape(past, p, -1) / setting.rates[:, None]
    estimate, spread = np.zeros((size, error.shape[1])), 100 * np.eye(size)
    for age in range(past, -1, -1):
        gain = np.linalg.solve(C @ spread @ C.T + V, C @ spread).T
        estimate = estimate + gain @ (error - changes[:age].sum(0) - C @ estimate)
        spread = spread - gain @ C @ spread
        if age:
            estimate = A @ estimate + B @ inputs.reshape(past, m, -1)[age - 1]
            spread = A @ spread @ A.T + W
    return estimate


@dataclass(frozen=True)
class Static:
    """Encode the present output alone."""

    def build(self, setting: Setting) -> WindowEncoder:
        return Window(1).build(setting)


@dataclass(frozen=True)
class Observer:
    """Correct the latent model's own prediction with each new output."""

    def build(self, setting: Setting) -> ObserverEncoder:
        model, embed = setting.design.model, setting.embed
        (p, size), m = model.C.shape, model.B.shape[1]
        _, gain = filter_gain(setting.design, setting.horizon)
        kept = (np.eye(size) - gain @ model.C) @ np.linalg.pinv(embed)[:size]
        along, outputs = equilibria(model)
        still = along[:size] @ np.linalg.pinv(outputs, 1e-6)
        still = still if np.abs(still).max(initial=0) < 10 else np.zeros_like(still)
        back = np.linalg.pinv(model.C, 1e-6)
        rest = back - back @ model.C @ still
        at_rest = embed[:, :size] @ (still + rest)
        readout, blend = setting.parts(np.hstack([kept, gain]), p + len(embed) + m)
        return ObserverEncoder(readout, blend, at_rest, tuple(setting.rates.tolist()))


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

    def parts(self, sketch: Sketch, rng: np.random.Generator) -> tuple[Lens, Window]:
        """A new lens, and the encoder for its readings."""
        pixels = len(sketch.slope)
        if self.shape and math.prod(self.shape) != pixels:
            raise InputError(
                f"`shape` = {tuple(self.shape)} makes {math.prod(self.shape)} pixels, but the "
                f"plant has {pixels} outputs."
            )
        order = np.sum(~sketch.scenery) + sketch.task.plant.signals.held
        frames = self.frames or math.ceil(order / len(sketch.rows)) + 1
        return Lens.of(sketch, self.hidden, rng), Window(frames)
