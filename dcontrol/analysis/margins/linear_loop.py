"""A linear closed loop, and the margins at the places where it can be opened."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...errors import InputError
from ...linear.response.frequency import (
    Matrices,
    Response,
    largest_gain,
    less_identity,
    peak,
    with_midpoints,
)
from ...linear.response.large import MOST_CORE_STATES, Delayed, LargeResponse, LargeSystem
from ...linear.systems.statespace import StateSpace
from .channel import Channel, OpenLoop, channel
from .disk import multiloop_disk

_MOST_STATES = 6500
_MOST_DENSE_STATES = 2000
_MOST_DELAY_STATES = 640


def check_order(states: float, *, dense: bool = False) -> None:
    """Refuse a loop whose margins would take too long. Each sample of a delayed signal is a state.

    `dense` says that the states are known not to be mostly delay lines.
    """
    if states > (_MOST_DENSE_STATES if dense else _MOST_STATES):
        raise InputError(
            f"The loop has {states:.0f} states, a sample of delay on one signal counting as one. "
            f"Margins take at most {_MOST_STATES} if all but {MOST_CORE_STATES} are delays, and "
            f"else {_MOST_DENSE_STATES}: reduce the model, or sample it more slowly."
        )


@dataclass(frozen=True)
class LinearLoop:
    """The closed loop from an addition to each signal to that signal before the addition.

    The signals are the inputs, then the outputs if they are listed. A sampled loop holds A - I.
    `closed` is None for a loop that has no solution, as with a feedthrough of -1.
    """

    closed: Matrices | None
    dt: float | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...] | None = None
    loop: Response | None = field(default=None, repr=False)
    """The open loop, where the user gave one."""
    valid_to: float = math.inf
    """The frequency up to which a rational model of a true delay is exact."""
    unstable_chain: bool = False
    """Whether a true delay and a feedthrough of 1 or more make infinitely many unstable poles."""
    parts: Callable[[], Iterable["LinearLoop"]] | None = field(default=None, repr=False)
    """Where the outputs are too many for `closed`: the same loop, for a few of them at a time."""
    given: StateSpace | None = field(default=None, repr=False)
    """The open loop as the user gave it, with any true delay."""

    @functools.cached_property
    def _large(self) -> LargeSystem | None:
        if self.closed is None:
            return None
        check_order(len(self.closed.A))
        large = LargeSystem.of(self.closed, self.dt)
        check_order(len(self.closed.A), dense=not isinstance(large, Delayed))
        return large

    def shifted_sensitivity(self, signals: Sequence[int]) -> Response:
        """S - I/2 for these signals."""
        assert self.closed is not None
        if self._large is not None:
            return LargeResponse(self._large, signals).plus(0.5)
        A, B, C, D = self.closed
        through = D[signals][:, signals] + np.eye(len(signals)) / 2
        return Response(Matrices(A, B[:, signals], C[signals], through), self.dt)

    @functools.cached_property
    def _at_inputs(self) -> Response:
        return self.shifted_sensitivity(list(range(len(self.input_names))))

    @property
    def _modes(self) -> Response:
        return self._large or self._at_inputs

    @functools.cached_property
    def poles(self) -> np.ndarray:
        if self.closed is None:
            return np.array([complex(math.inf)])
        return self._modes.poles + (self.dt is not None)

    @functools.cached_property
    def stable(self) -> bool:
        return self.closed is not None and not self.unstable_chain and self._modes.stable

    @functools.cached_property
    def spectral_radius(self) -> float:
        if not len(self.poles):
            return 0.0
        if self.dt is None:
            return math.exp(min(np.real(self.poles).max(), 700))
        return float(np.abs(self.poles).max())

    def opened(self, signal: int) -> OpenLoop:
        """The loop opened at one signal."""
        alone = len(self.input_names) == 1 and signal == 0
        if self.closed is None:
            return OpenLoop(None, self.loop)
        G = self._at_inputs if alone else self.shifted_sensitivity([signal])
        return OpenLoop(G, self.loop if alone and self._large is None else None)

    def peak(self, offset: float) -> float:
        """The peak of |S - offset| at the worst input: Ms for 0, and Mt for 1."""
        opened = (self.opened(i).G for i in range(len(self.input_names)))
        return max(math.inf if G is None else peak(G.plus(0.5 - offset))[0] for G in opened)

    def at_inputs(self) -> StateSpace | None:
        """The open loop L, which `(I + L)^-1` closes."""
        if self.given is not None or self.closed is None:
            return self.given
        (A, B, C, D), names = self.closed, self.input_names
        m = len(names)
        back = np.linalg.inv(np.eye(m) + D[:m, :m])
        A, B = A - B[:, :m] @ back @ C[:m] + np.eye(len(A)), B[:, :m] @ back
        through = -back @ D[:m, :m]
        return StateSpace(A, B, -back @ C[:m], through, dt=self.dt, inputs=names, outputs=names)

    def _channels(self, names: tuple[str, ...], first: int) -> tuple[Channel, ...]:
        if self.closed is None and len(names) > 1:
            return tuple(Channel(n, (1.0, 1.0), 0.0, 0.0, 0.0, math.nan, (), ()) for n in names)
        with np.errstate(all="ignore"):
            return tuple(
                channel(self.opened(first + i), name, self.stable, self.valid_to)
                for i, name in enumerate(names)
            )

    @functools.cached_property
    def inputs(self) -> tuple[Channel, ...]:
        return self._channels(self.input_names, 0)

    @functools.cached_property
    def outputs(self) -> tuple[Channel, ...]:
        if self.output_names is None:
            return self.inputs
        if self.parts is not None:
            return tuple(channel for part in self.parts() for channel in part.outputs)
        return self._channels(self.output_names, len(self.input_names))

    @functools.cached_property
    def disk(self) -> float:
        least = min(channel.disk for channel in self.inputs)
        if len(self.inputs) == 1 or not self.stable:
            return least
        return min(least, multiloop_disk(self._at_inputs))


def _closed(system: StateSpace, names: tuple[str, ...]) -> LinearLoop:
    A, B, C, D = given = less_identity(system.A, system.B, system.C, system.D, system.dt)
    loop = Response(given, system.dt)
    eye = np.eye(len(D))
    least = abs(1 + D[0, 0]) if D.size == 1 else np.linalg.svd(eye + D, compute_uv=False)[-1]
    if least < 1e-12:
        return LinearLoop(None, loop.dt, names, loop=loop)
    S = 1 / (1 + D) if D.size == 1 else np.linalg.inv(eye + D)
    return LinearLoop(Matrices(A - B @ S @ C, B @ S, -S @ C, -S @ D), loop.dt, names, loop=loop)


def unit_feedback(system: StateSpace) -> LinearLoop:
    """The open loop `system`, closed by negative unit feedback."""
    outputs, inputs = np.shape(system.D)
    if outputs != inputs:
        raise InputError(
            f"`loop` must have as many outputs as inputs to be closed, but has {outputs} and "
            f"{inputs}. Put the controller in series with the plant."
        )
    check_order(len(system.A) + (0 if system.dt is None else inputs * system.delay / system.dt))
    names = system.inputs or tuple(f"u{i}" for i in range(inputs))
    if system.dt is not None or not system.delay:
        return replace(_closed(system.absorb_delay(), names), given=system)
    return replace(_with_true_delay(system, names), given=system)


def _with_true_delay(system: StateSpace, names: tuple[str, ...]) -> LinearLoop:
    """Stand in for the delay with an all-pass that equals it wherever the loop has gain to matter.

    Beyond that band neither the delay nor the all-pass can bring the loop to a margin.
    """
    rational = Response(less_identity(system.A, system.B, system.C, system.D, None), None)
    through = float(np.abs(np.linalg.eigvals(rational.system.D)).max())
    band = 8 / system.delay
    while True:
        sections = math.ceil(band * system.delay / 4)
        if 8 * sections * len(names) > _MOST_DELAY_STATES:
            raise InputError(
                f"`loop` has gain up to {band:.3g} rad/s, where its delay turns the phase too "
                "many times to follow. Remove the dynamics that fast, or sample the loop."
            )
        found = _closed(system.absorb_delay(sections=sections), names)
        found = replace(found, valid_to=band, unstable_chain=through >= 1)
        if found.unstable_chain:
            return found
        level = 1.0
        if found.stable:
            level = min(1 / channel.gain[1] for channel in found.inputs)
            if len(names) > 1:
                level = (2 - found.disk) / (2 + found.disk)
        elif np.any((np.real(found.poles) > 0) & (np.abs(found.poles) < band)):
            return found
        level = max(level, float(largest_gain(rational.system.D[None])[0]), 1e-9) * (1 + 1e-5)
        edges = np.sort(rational.level_frequencies(level))
        inside = largest_gain(rational(with_midpoints(edges)))[:-1:2] > level
        needed = edges[inside].max(initial=0)
        if needed <= band:
            return found
        band = min(1.05 * needed, 4 * band)
