"""Estimate from which starts a loop returns to its equilibrium, by simulating many."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ...model.plant import Plant
from ...model.policy import Policy
from ...model.policy_snapshot import as_policy
from ...model.signals import wrap
from ...model.task import Episode, Task
from ...model.trim import Equilibrium
from ...model.user_policy import PolicyLike
from ...runtime import checks
from ...runtime.arrays import Array, ArrayLike
from ...runtime.jit import jit
from ...runtime.progress import Show, progress_bar
from ...simulation.calibrate import TOLERANCE, calibrated_on
from ...simulation.rollout import ExternalInputs, Rules, finite_and_bounded, rollout
from ..linearization import reachable
from ..margins.judge import Place, margins
from ..margins.linear_loop import LinearLoop
from .counterexamples import Fails, nearest_failure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BATCHES = 8
_STARTS_PER_CALL = 256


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

    def contains(self, x: ArrayLike) -> np.ndarray:
        """Whether a state, or each row of `x`, is inside the ellipsoid."""
        away = wrap(checks.real(x, "x") - self.centre, self.angles)
        return (np.einsum("...i,ij,...j->...", away, self.P, away) <= 1) & bool(len(self.points))

    def plot(
        self, path: str | os.PathLike | None = None, *, states: Sequence[str] | None = None
    ) -> "Figure":
        """A figure of the samples and the ellipsoid, along two states given by name."""
        from ...report.attraction import plot_region

        return plot_region(self, states, path)

    def __repr__(self) -> str:
        if not len(self.points):
            return "Region of attraction (sampled): empty, as the loop is not stable"
        reach = ", ".join(map("{} \N{PLUS-MINUS SIGN}{:.3g}".format, self.states, self.half_widths))
        return (
            f"Region of attraction (sampled, not proven): all {self.contains(self.points).sum()} "
            f"starts converged in an ellipsoid that reaches {reach}"
            + ("" if self.bounded else "; no start failed, so it may be larger")
        )


@jit
def _outcomes(
    plant: Plant,
    policy: Policy,
    starts: Array,
    steady: Equilibrium,
    P: Array,
    ripple: Array,
    steps: int,
) -> Array:
    """For each start, whether it has returned and whether it is lost.

    It has returned if it ends far nearer the equilibrium than it has been, or within the ripple.
    It is lost at a thousand times its first distance.
    """

    def distance(x: Array, slack: Array | float = 0.0) -> Array:
        away = wrap(x - steady.x, plant.signals.state_angles)
        away = jnp.sign(away) * jnp.maximum(jnp.abs(away) - slack, 0)
        return away @ P @ away

    result = rollout(
        plant,
        policy,
        Episode(starts, {}, None),
        ExternalInputs(),
        Rules(lambda now: distance(now.before.plant.x), bound=finite_and_bounded(starts)),
        steps=steps,
        held=steady.u,
    )
    last = jax.vmap(distance, (0, None))(result.x, ripple)
    lost = ~result.ok | (last > 1e6 * jax.vmap(distance)(starts) + 1e6 * ripple @ P @ ripple)
    return jnp.stack([result.ok & (last <= 1e-6 * result.total / steps), lost], 1)


def _shape(loop: LinearLoop, n: int, unit: np.ndarray) -> np.ndarray:
    """A quadratic Lyapunov function of the linearised loop, over the plant's states."""
    assert loop.closed is not None
    A, B = loop.closed.A + np.eye(len(loop.closed.A)), loop.closed.B[:, : len(unit)] * unit
    moved = np.abs(np.diag(scipy.linalg.solve_discrete_lyapunov(A, B @ B.T)))[:n]
    # A state that no input reaches, such as a distractor's, has only rounding error here.
    reached = reachable(A != 0, np.abs(B).sum(1) > 0)
    moved = np.where(reached[:n] & (moved > 0), moved, moved.max() or 1)
    Q = np.diag(np.pad(1 / moved, (0, len(A) - n)))
    P = scipy.linalg.solve_discrete_lyapunov(A.T, Q)[:n, :n]
    return (P + P.T) / 2 / np.mean(np.diag(P) * moved)


def _largest_ball(
    fails: Fails, axes: np.ndarray, radius: float, count: int, rng: np.random.Generator, show: Show
) -> tuple[float, np.ndarray, np.ndarray]:
    """The radius within which no start fails; and the last starts, with which of them did."""
    n, clean, kept = len(axes), 0, []

    def random(radii: np.ndarray) -> np.ndarray:
        directions = rng.normal(size=(count, n))
        return directions * (radii / np.linalg.norm(directions, axis=1))[:, None]

    # Along each state, and to where the ellipsoid reaches farthest in each.
    special = np.vstack([np.linalg.inv(axes), axes.T])
    special /= np.linalg.norm(special, axis=1, keepdims=True)
    rays = np.vstack([special, -special])[None] * np.geomspace(1e-6, 1, 16)[:, None, None]
    points = np.vstack([random(radius * 10 ** rng.uniform(-8, 0, count)), *radius * rays])
    for batch in range(_MOST_BATCHES):
        text = f"Region of attraction, batch {batch + 1}"
        show(text, 0)
        failed, before = fails(points), radius
        radii = np.linalg.norm(points, axis=1)
        if failed.any() and (batch < 2 or radii[failed].min() <= radius):
            worst = nearest_failure(fails, points[failed], rng, functools.partial(show, text))
            radius = min(radius, 0.95 * float(np.linalg.norm(worst)))
            points, failed = np.vstack([points, worst]), np.append(failed, True)
        near = np.linalg.norm(points, axis=1) < 4 * radius
        kept.append((points[near], failed[near]))
        show(f"{text}: {failed.sum()} of {len(failed)} starts failed", 1)
        clean = clean + 1 if radius == before else 0
        if clean == 2:
            break
        inside = rng.random(count) ** (1 / (2 * n))
        points = random(radius * np.where(np.arange(count) % 2, inside, rng.uniform(1, 3, count)))
    points, failed = map(np.concatenate, zip(*kept[-2:], strict=True))
    return radius, points, failed


def region_of_attraction(
    plant: Plant | Task,
    policy: PolicyLike,
    *,
    at: Place = None,
    samples: int = 2000,
    seed: int = 0,
    progress: bool = True,
) -> Region:
    """An ellipsoid of starts from which the noise-free loop returned to its equilibrium.

    Its shape is a Lyapunov function of the linearised loop. It is shrunk to the nearest failure
    that a search finds, until two fresh batches of `samples` starts in a row have none inside it.
    For a task, the nominal plant is used. `progress` is shown on standard error.
    """
    if isinstance(plant, Task):
        plant, at = plant.plant, plant.goal if at is None else at
    found, n = margins(plant, policy, at=at), len(plant.states)
    count = checks.count(samples, "samples", least=100)
    steady, angles = found.equilibrium, plant.signals.state_angles
    if not found.stable or steady is None or found.linear is None:
        centre = np.zeros(n) if steady is None else np.asarray(steady.x)
        points, converged = np.zeros((0, n)), np.zeros(0, bool)
        return Region(centre, np.eye(n), points, converged, True, plant.states, angles)
    centre, (low, high) = np.asarray(steady.x), plant.input_limits
    P = _shape(found.linear, n, np.where(np.isfinite(high - low), high - low, 1))
    axes = np.linalg.inv(np.linalg.cholesky(P))
    steps = int(np.clip(-40 / np.log(found.spectral_radius + 1e-9), 400, 50_000))
    near = 1e-2 * np.linalg.norm(axes, axis=0)
    probes = Episode(
        np.random.default_rng(0).uniform(centre - near, centre + near, (32, n)), {}, None
    )
    policy, rng = as_policy(policy, plant), np.random.default_rng(seed)
    ripple = np.zeros(n) if found.ripple is None else 1.5 * found.ripple
    stepped = calibrated_on(plant, policy, probes, steady.u, 200, TOLERANCE / 30)

    def outcomes(starts: np.ndarray, steps: int) -> np.ndarray:
        """Rows of (returned, lost)."""
        batches = np.resize(starts, (-(-len(starts) // _STARTS_PER_CALL), _STARTS_PER_CALL, n))
        with jax.enable_x64(True):
            found = [_outcomes(stepped, policy, x, steady, P, ripple, steps) for x in batches]
        return np.concatenate(found)[: len(starts)]

    def fails(points: np.ndarray) -> np.ndarray:
        starts = (centre + points @ axes).reshape(-1, n)
        returned, lost = outcomes(starts, steps // 3).T
        if (undecided := ~(returned | lost)).any():
            returned[undecided] = outcomes(starts[undecided], steps)[:, 0]
        return ~returned.reshape(points.shape[:-1])

    # Past half a turn the ellipsoid would overlap itself.
    farthest = np.min(np.pi / np.linalg.norm(axes, axis=0)[angles], initial=1e4)
    with progress_bar(progress) as show:
        radius, points, failed = _largest_ball(fails, axes, farthest, count, rng, show)
    bounded = bool(radius < farthest or failed.any())
    return Region(
        centre, P / radius**2, centre + points @ axes, ~failed, bounded, plant.states, angles
    )
