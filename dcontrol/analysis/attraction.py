"""Estimate from which starts a loop returns to its equilibrium, by simulating many."""

import os
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from .. import checks
from ..eager import Array, jit
from ..model.plant import Plant
from ..model.signals import wrap
from ..model.task import Episode, Task, uniform
from ..model.user_policy import as_policy
from ..simulation.calibrate import TOLERANCE, calibrated
from ..simulation.rollout import Drive, finite_and_bounded, rollout
from .linear_loop import LinearLoop
from .margins import margins

_STRETCHES = 8


@dataclass(frozen=True)
class Region:
    """A sampled estimate, not a proof.

    Every sampled start with `(x - centre)' P (x - centre) <= 1` converged. `points` are starts in
    and around that ellipsoid, and `converged` tells which did. `bounded` is false where no start
    failed at all, so that the ellipsoid shows only how far the search went.
    """

    centre: np.ndarray
    P: np.ndarray
    points: np.ndarray
    converged: np.ndarray
    bounded: bool
    states: tuple[str, ...]
    angles: np.ndarray
    sampled: bool = True

    @property
    def half_widths(self) -> np.ndarray:
        """How far the ellipsoid reaches along each state."""
        return np.sqrt(np.diag(np.linalg.inv(self.P))) if len(self.points) else 0 * self.centre

    def contains(self, x: Any) -> Any:
        """Whether a state, or each row of `x`, is inside the ellipsoid."""
        away = wrap(checks.real(x, "x") - self.centre, self.angles)
        return (np.einsum("...i,ij,...j->...", away, self.P, away) <= 1) & bool(len(self.points))

    def plot(self, path: str | os.PathLike | None = None, *, states: Any = None) -> Any:
        """A figure of the samples and the ellipsoid, along two states given by name."""
        from ..report.attraction import plot_region

        return plot_region(self, states, path)

    def __repr__(self) -> str:
        if not len(self.points):
            return "Region of attraction (sampled): empty, as the loop is not stable"
        reach = ", ".join(
            f"{n} \N{PLUS-MINUS SIGN}{w:.3g}"
            for n, w in zip(self.states, self.half_widths, strict=True)
        )
        return (
            f"Region of attraction (sampled, not proven): all {self.contains(self.points).sum()} "
            f"starts converged in an ellipsoid that reaches {reach}"
            + ("" if self.bounded else "; no start failed, so it may be larger")
        )


@jit
def _returns(plant: Plant, policy: Any, starts: Array, rest: Any, P: Array, steps: int) -> Array:
    """Which starts end far nearer the equilibrium than they have been."""

    def distance(now: Any) -> Array:
        away = wrap(now.before.plant.x - rest.x, plant.signals.state_angles)
        return away @ P @ away

    result = rollout(
        plant,
        policy,
        Episode(starts, {}, None),
        Drive(),
        steps=steps,
        held=rest.u,
        score=distance,
        bound=finite_and_bounded(starts),
    )
    away = wrap(result.last.plant.x - rest.x[None], plant.signals.state_angles[None])
    return result.ok & (jnp.einsum("bi,ij,bj->b", away, P, away) <= 1e-6 * result.total / steps)


def _shape(loop: LinearLoop, n: int, unit: np.ndarray) -> np.ndarray:
    """A quadratic Lyapunov function of the linearised loop, over the plant's states."""
    assert loop.closed is not None
    A, B = loop.closed.A + np.eye(len(loop.closed.A)), loop.closed.B[:, : len(unit)] * unit
    moved = np.abs(np.diag(scipy.linalg.solve_discrete_lyapunov(A, B @ B.T)))[:n]
    # A state that no input reaches, such as a distractor's, has only rounding error here.
    reached = np.abs(B).sum(1) > 0
    for _ in A:
        reached = reached | (A[:, reached] != 0).any(1)
    moved = np.where(reached[:n] & (moved > 0), moved, moved.max() or 1)
    P = scipy.linalg.solve_discrete_lyapunov(A.T, np.diag(np.pad(1 / moved, (0, len(A) - n))))[
        :n, :n
    ]
    return (P + P.T) / 2 / np.mean(np.diag(P) * moved)


def region_of_attraction(
    plant: Plant | Task, policy: Any, *, at: Any = None, samples: int = 2000, seed: int = 0
) -> Region:
    """An ellipsoid of starts from which the noise-free loop returned to its equilibrium.

    Its shape is a Lyapunov function of the linearised loop. It is shrunk until two fresh batches
    of `samples` starts in a row have no failure inside it. For a task, the nominal plant is used.
    """
    if isinstance(plant, Task):
        plant, at = plant.plant, plant.goal if at is None else at
    found, count, n = (
        margins(plant, policy, at=at),
        checks.count(samples, "samples", least=100),
        len(plant.states),
    )
    rest, angles = found.equilibrium, plant.signals.state_angles
    if not found.stable or rest is None or found.loop is None:
        centre = np.zeros(n) if rest is None else np.asarray(rest.x)
        return Region(
            centre, np.eye(n), np.zeros((0, n)), np.zeros(0, bool), True, plant.states, angles
        )
    centre, (low, high) = np.asarray(rest.x), plant.input_limits
    P = _shape(found.loop, n, np.where(np.isfinite(high - low), high - low, 1))
    axes = np.linalg.inv(np.linalg.cholesky(P))
    steps = int(np.clip(-40 / np.log(found.spectral_radius + 1e-9), 400, 50_000))
    near = 1e-2 * np.linalg.norm(axes, axis=0)
    start = uniform(centre - near, centre + near)
    probe = Task(plant, horizon=200, cost=lambda x, u: 0.0, start=start, goal=centre)
    policy, rng = as_policy(policy, plant), np.random.default_rng(seed)
    stepped = calibrated(probe, policy, TOLERANCE / 30)

    def tried(radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = rng.normal(size=(count, n))
        starts = (
            centre + (directions * (radii / np.linalg.norm(directions, axis=1))[:, None]) @ axes
        )
        with jax.enable_x64(True):
            return starts, np.asarray(_returns(stepped, policy, starts, rest, P, steps))

    # Past half a turn the ellipsoid would overlap itself.
    radius = farthest = np.min(np.pi / np.linalg.norm(axes, axis=0)[angles], initial=1e4)
    radii, clean = radius * 10 ** rng.uniform(-8, 0, count), 0
    kept = []
    for _ in range(_STRETCHES):
        starts, converged = tried(radii)
        failed = radii[~converged].min(initial=np.inf)
        clean = clean + 1 if failed > radius else 0
        radius = min(radius, 0.95 * failed) if failed <= radius else radius
        kept.append((starts[radii < 4 * radius], converged[radii < 4 * radius]))
        if clean == 2 and len(kept) > 1:
            break
        inside = rng.random(count) ** (1 / (2 * n))
        radii = radius * np.where(np.arange(count) % 2, inside, rng.uniform(1, 3, count))
    points, converged = map(np.concatenate, zip(*kept[-2:], strict=True))
    return Region(
        centre,
        P / radius**2,
        points,
        converged,
        bool(radius < farthest or not converged.all()),
        plant.states,
        angles,
    )
