"""The scales, LQR and Kalman filter at a task's goal, for trained and predictive policies alike.

Like the local model, they are in NumPy in an eager call and in JAX under a transformation.
"""

import contextlib
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Float

from ..errors import InputError, SolveError
from ..linear.dense import iterate, module
from ..linear.equations.diagnosis import unreachable_mode, why_no_solution
from ..linear.equations.lyapunov import stable_solution
from ..linear.equations.riccati import dare
from ..model import episodes as drawing
from ..model.signals import WIDE, wrap
from ..model.task import Task, check_task
from ..runtime.arrays import Array, is_eager, to_numpy
from ..runtime.jit import jit
from ..runtime.trees import changed
from .linearity import linear_range
from .local_model import (
    EPISODES,
    LocalModel,
    jacobians,
    open_loop_model,
    sample_episodes,
    with_cost,
)
from .sizes import Values, constant, moments, radius, scan, sqrt

_DECAYS = 6.0
"""Time constants in an episode for a mode to count as fast enough."""

_SENSOR_FLOOR = 0.003
"""The share of its scale to which a sensor is taken to be good, at best."""


@dataclass(frozen=True)
class LocalDesign:
    """An LQR on the state of `model` followed by the integrals of `integrated @ y`.

    `Q` is the cost's own weight; `extra` is added to its diagonal to make the loop settle. Unless
    `ok`, the Riccati equation has no solution, K is zero and P is the stage weight.
    `moves @ held` maps a change of the wanted output to that of the equilibrium's (u, y), and
    `obstacle` says why no controller can stabilise the plant. Only `local_design` sets those,
    and the `linear_range`.
    """

    model: LocalModel
    A: Float[Values, "n n"]
    B: Float[Values, "n m"]
    Q: Float[Values, "n n"]
    R: Float[Values, "m m"]
    S: Float[Values, "n m"]
    extra: Float[Values, " n"]
    K: Float[Values, "m n"]
    P: Float[Values, "n n"]
    ok: Values
    integrated: Float[Values, "k p"]
    moves: Values
    held: Values
    obstacle: str | None = None
    linear_range: float = 0.0
    shifts: Float[np.ndarray, "e p+m"] | None = None
    """How `vary` moves the goal's (y, u) in some episodes; None if it does not."""
    process: Float[Values, "j j"] | None = None
    """The covariance to design a filter for, where that has been chosen already."""

    @property
    def radius(self) -> float:
        return radius(self.A - self.B @ self.K)

    @property
    def pace(self) -> float:
        """The share of its size by which the state typically changes in one sample."""
        xp, change = module(self.A), self.A - self.B @ self.K - np.eye(len(self.A))
        pace = xp.clip(xp.median(abs(xp.linalg.eigvals(change))), 1e-4, 0.3)
        return float(pace) if xp is np else pace


def lqr(model: LocalModel, R: Values, extra: Values, integrated: Values) -> LocalDesign:
    """The LQR of the model's cost, with the input weight R and `extra` added to the state's."""
    xp, size, count = module(model.A), len(model.A), len(integrated)
    A = xp.block([[model.A, xp.zeros((size, count))], [integrated @ model.C, xp.eye(count)]])
    B, S = (xp.pad(M, ((0, count), (0, 0))) for M in (model.B, model.H[:size, size:]))
    Q = xp.pad(model.H[:size, :size], (0, count))
    K, P, ok = xp.zeros_like(B.T), Q + xp.diag(extra), xp.array(False)
    with contextlib.suppress(SolveError):
        found = dare(A, B, P, R, S)
        ok = xp.asarray(found.ok)
        K, P = xp.where(ok, found.K, K), xp.where(ok, found.P, P)
    return LocalDesign(model, A, B, Q, R, S, extra, K, P, ok, integrated, np.zeros(0), np.zeros(0))


def _input_weight(model: LocalModel) -> Values:
    """A free input would get a gain that only an exact, unlimited plant can take."""
    xp, R = module(model.A), model.H[len(model.A) :, len(model.A) :]
    return R + xp.diag(xp.where(xp.diag(R) < 1e-9, 1e-4, 1e-9 * xp.diag(R)))


def regulator(model: LocalModel, horizon: int) -> LocalDesign:
    """The LQR, in which a mode that the cost ignores also settles, where that is almost free."""
    xp, size = module(model.A), len(model.A)
    weights = xp.asarray(np.r_[1e-8, np.logspace(-6, -1, 6)])
    start = model.start + horizon * model.process + 1e-6 * xp.eye(size)

    def design(model: LocalModel, i: Values) -> LocalDesign:
        extra = xp.full(size, weights[i])
        return lqr(model, _input_weight(model), extra, xp.zeros((0, len(model.C))))

    # The choice is discrete, so it needs no derivative, and a while loop has none.
    fixed, start = constant((model, start))

    def attempt(state: tuple[Values, ...]) -> tuple[Values, ...]:
        i, best, slowest, least = state
        option = design(fixed, i)
        K, S, closed = option.K, option.S, option.A - option.B @ option.K
        own = option.Q - S @ K - K.T @ S.T + K.T @ option.R @ K
        cost = xp.sum(stable_solution(closed.T, own, True) * start)
        least = xp.where(i == 0, xp.sum(option.P * start), least)
        costly = (cost > 1.002 * least) & (slowest < 0.5 ** (1 / horizon))
        pole = radius(closed)
        better = ~costly & (pole < slowest**1.05)
        following = xp.where(costly, len(weights), i + 1)
        return following, xp.where(better, i, best), xp.where(better, pole, slowest), least

    def too_slow(state: tuple[Values, ...]) -> Values:
        return (state[0] < len(weights)) & (state[2] >= np.exp(-_DECAYS / horizon))

    first = (*xp.zeros(2, np.int32), *xp.full(2, np.inf, model.A.dtype))
    return design(model, iterate(too_slow, attempt, first)[1])


def _with_integrals(model: LocalModel, integrated: np.ndarray, horizon: int) -> LocalDesign:
    """The gentlest integral action that settles in time, or nearly as fast as any."""
    R, counts = _input_weight(model), [len(model.A), len(integrated)]
    weights = np.logspace(-3, 5, 17) / horizon**2
    options = [lqr(model, R, np.repeat([1e-6, w], counts), integrated) for w in weights]
    rates = np.array([-np.log(max(option.radius, 1e-9)) * horizon for option in options])
    usable = np.array([option.ok for option in options])
    design = options[np.argmax(usable & (rates >= min(1.5 * _DECAYS, 0.8 * rates.max())))]
    if not design.ok:
        return design
    # Each integral is put in units that give a unit of input.
    size = len(model.A)
    unit = np.concatenate([np.ones(size), 1 / np.linalg.norm(design.K[:, size:], axis=0)])
    return replace(
        design,
        A=design.A * unit / unit[:, None],
        extra=design.extra * unit**2,
        K=design.K * unit,
        P=design.P * np.outer(unit, unit),
        integrated=integrated / unit[size:, None],
    )


def _obstacle(model: LocalModel, task: Task) -> str | None:
    if mode := unreachable_mode(model.A, model.B, discrete=True):
        return (
            f"The plant cannot be stabilised at its goal: no input acts on its mode at {mode}, "
            f"which is not stable. Check how the inputs {task.plant.inputs} enter `f` there."
        )
    if mode := unreachable_mode(model.A.T, model.C.T, discrete=True):
        return (
            f"The plant cannot be stabilised at its goal: its mode at {mode} is not stable and "
            f"does not show in the outputs {task.plant.outputs}. Measure more in `output`."
        )
    return None


def scaled_model(task: Task, A: Values, B: Values, C: Values) -> tuple[LocalModel, str | None]:
    """The model in units of the peaks of its own closed loop, and any obstacle to stabilising it.

    An eager call that finds an obstacle shrinks A until it is stable. Where there is no LQR, the
    scales stay those of the open loop.
    """
    xp, n, signals = module(A), len(task.goal.x), task.plant.signals
    model = with_cost(open_loop_model(task, A, B, C), task)
    if obstacle := _obstacle(model, task) if xp is np else None:
        model = replace(model, A=0.98 * model.A / max(1, radius(model.A)))
    design = regulator(model, task.horizon)
    K, usable = design.K, design.ok & (model.start.any() | model.disturbance.any())
    closed = usable * (model.A - model.B @ K)
    spread = moments(closed, model.start, model.disturbance, task.horizon)
    x = sqrt(xp.einsum("tii->ti", spread).max(0))
    u = sqrt(xp.einsum("ai,tij,aj->ta", K, spread, K, optimize=True).max(0))
    limited = np.isfinite(signals.high - signals.low)
    # Limits cut that response short, though not in proportion.
    x = xp.maximum(x / u[limited].max(initial=1) ** 0.35, sqrt(xp.diag(model.start)))
    u = xp.maximum(xp.maximum(u, model.holding), 1e-2 * u.max() + 1e-9)
    u = xp.where(limited, xp.minimum(2 * u, 1), u)
    x = xp.concatenate([xp.maximum(x[:n], 1e-3), xp.tile(u, signals.held)])
    model = with_cost(model.rescaled(xp.where(usable, x, 1), xp.where(usable, u, 1)), task)
    # An output with no slope at the goal, such as a cosine, still moves.
    seen = xp.asarray(_outputs(task, sample_episodes(task, EPISODES)[0].x0)) - task.goal.y[None]
    flat, moved = abs(model.C).max(1) == 0, sqrt(xp.mean(seen**2, 0))
    y = xp.where(usable & flat & (moved > 0), moved / model.y_scale, 1)
    return replace(model, y_scale=model.y_scale * y, sensor=model.sensor / y**2), obstacle


@jit(brief=True)
def _outputs(task: Task, x: Array) -> Array:
    return jax.vmap(lambda x: task.plant.measure(x, task.goal.u))(x)


def equilibria(model: LocalModel) -> tuple[Float[Values, "v k"], Float[Values, "p k"]]:
    """The directions in which the equilibrium can move: their (x, u), and their y."""
    xp, size = module(model.A), len(model.A)
    drift = xp.hstack([model.A - xp.eye(size), model.B])
    largest = abs(drift).max(1, keepdims=True)
    drift /= xp.where(largest > 0, largest, 1)
    if xp is np:
        along = scipy.linalg.null_space(drift, rcond=1e-10)
    else:  # The projector serves as a basis would, and has a fixed shape and a derivative.
        inverse = jnp.linalg.pinv(drift, rtol=max(1e-10, 10 * jnp.finfo(drift.dtype).eps))
        along = xp.eye(len(inverse)) - inverse @ drift
    return along, model.C @ along[:size]


def held_outputs(
    model: LocalModel, tracked: Array | None, n: int, weights: Values | None = None
) -> tuple[Float[Values, "m p"], Float[Values, "v m"]]:
    """The combinations of outputs that set points hold, and how (x, u, y) moves with them.

    They are the `tracked` rows of the plant's `n` states, its inputs and its outputs, if the
    sensors can hold those. Else they give the equilibrium whose outputs are nearest by `weights`:
    by default, the cost of the states that each shows. Rows that are not needed are zero.
    """
    xp, m, (along, outputs) = module(model.A), len(model.u_scale), equilibria(model)
    shown = abs(model.C[:, :n]) @ xp.diag(model.H)[:n]
    rows = outputs.T * ((shown if weights is None else weights) + 1e-6)[None]
    directions, sizes, _ = xp.linalg.svd(constant(rows @ outputs))
    rounding = 50 * np.finfo(sizes.dtype).eps
    needed = sizes > xp.maximum(1e-12, rounding * sizes[0])
    held = _unit_rows((directions * needed[None]).T[:m] @ rows)
    if tracked is not None and 0 < len(tracked) <= m:
        of_x = tracked[:, :n] * model.x_scale[None, :n] @ xp.linalg.pinv(model.C)[:n]
        wanted = _unit_rows(tracked[:, n + m :] * model.y_scale[None] + of_x)
        possible = xp.linalg.matrix_rank(wanted @ outputs, 1e-6) == len(wanted)
        held = xp.where(possible, xp.eye(m, len(wanted)) @ wanted, held)
    return held, xp.vstack([along, outputs]) @ xp.linalg.pinv(held @ outputs, rounding)


def _unit_rows(M: Values) -> Values:
    length = sqrt((M**2).sum(1, keepdims=True))
    return M / module(M).where(length > 0, length, 1)


def _shifts(task: Task, model: LocalModel) -> np.ndarray | None:
    if not task.vary or len(model.C) > WIDE:
        return None
    episodes = sample_episodes(task, EPISODES)[0]
    if episodes.reference is not None:
        episodes = episodes._replace(reference=0 * episodes.reference + task.goal.y[None])
    goals = to_numpy(drawing.goals(task, episodes))
    y = wrap(goals.y - task.goal.y, task.plant.signals.output_angles) / model.y_scale
    shifts = np.hstack([y, (goals.u - task.goal.u) / model.u_scale])
    return shifts if np.abs(shifts).max() > 1e-4 else None


def _with_typical_delay(task: Task) -> Task:
    """A dead time that lies outside its range in `vary` is no basis for a design."""
    plant, span = task.plant, task.vary.get("delay")
    if task.longest_delay is None or span is None or span.low <= plant.delay <= span.high:
        return task
    steps = round(float(span.low + span.high) / 2 / plant.dt)
    return changed(task, plant=plant.with_signals(delay_steps=steps))


def local_design(task: Task, integral: bool | None = None) -> LocalDesign:
    """Where training starts. Integral action is on by default where a load leaves an offset."""
    check_task(task)
    if not is_eager():
        raise InputError("Make a policy outside jit, vmap and grad; then pass it in.")
    task = _with_typical_delay(task)
    with jax.enable_x64(True):
        model, obstacle = scaled_model(task, *jacobians(task, strict=True))
        held, moves = held_outputs(model, task.tracked, len(task.goal.x))
        held, moves = held[held.any(1)], moves[len(model.A) :, held.any(1)]
        shifts = _shifts(task, model)
        is_loaded = model.holding.any() or shifts is not None
        if len(held) and (is_loaded if integral is None else integral):
            design = _with_integrals(model, held, task.horizon)
        else:
            design = regulator(model, task.horizon)
        design = replace(design, linear_range=linear_range(task, model), shifts=shifts)
    if not design.ok:
        weight = design.Q + np.diag(design.extra)
        reason = why_no_solution(design.A, design.B, weight, design.R, design.S, True)
        raise InputError(f"The plant cannot be stabilised at its goal. {reason}")
    return replace(design, moves=moves, held=held, obstacle=obstacle)


def sensor_variances(model: LocalModel) -> Float[Values, " p"]:
    return model.sensor + _SENSOR_FLOOR**2


def lqg_loop(
    design: LocalDesign, kept: Values, sensed: Values, process: Values
) -> tuple[Values, Values]:
    """The loop of (x, the error of its prediction), and the covariance that drives it.

    For the filter gain L, `kept` is I - L C, and `sensed` is the covariance of L times the noise.
    """
    xp, A, B = module(design.A), design.model.A, design.model.B
    acting = B @ design.K[:, : len(A)]
    closed = xp.block([[A - acting, acting @ kept], [xp.zeros_like(A), A @ kept]])
    through = xp.vstack([acting, A])
    return closed, xp.tile(process, (2, 2)) + through @ sensed @ through.T


def filter_gain(design: LocalDesign, horizon: int) -> tuple[Values, Values]:
    """The process covariance to design an estimator for, and its filter gain.

    The plant's own noise may be zero, so some is added, at the input as in loop transfer recovery
    (Doyle and Stein, 1979) and on each state: as much as gives the least cost from unknown starts.
    """
    model, xp = design.model, module(design.A)
    A, B, C, eye = model.A, model.B, model.C, xp.eye(len(model.A))
    variances, summary = sensor_variances(model), None
    if len(C) > WIDE:
        # Many outputs tell no more of the state than one combination of them for each state.
        directions, C = xp.linalg.qr(C / xp.sqrt(variances)[:, None])
        variances, summary = xp.ones(len(C)), directions.T / xp.sqrt(variances)[None]
    K, V, added = design.K[:, : len(A)], xp.diag(variances), B @ B.T + design.pace**2 * eye
    unseen, levels = xp.vstack([eye, eye - xp.linalg.pinv(C) @ C]), xp.logspace(-3, 0, 7)

    def gain(W: Values) -> Values:
        spread = dare(A.T, C.T, W, V).P
        return xp.linalg.solve(C @ spread @ C.T + V, C @ spread).T

    def attempt(i: int) -> tuple[int, tuple[Values, ...]]:
        W = model.process + levels[i] ** 2 * added
        L = gain(W)
        kept = eye - L @ C
        closed, noise = lqg_loop(design, kept, L @ V @ L.T, model.disturbance)
        total = moments(closed, unseen @ model.start @ unseen.T, noise, horizon).sum(0)
        signals = xp.block([[eye, 0 * eye], [-K, K @ kept]])
        jitter = horizon * xp.trace(design.R @ K @ L @ V @ L.T @ K.T)
        slow = xp.maximum(1.0, radius(A @ kept) ** horizon * np.exp(_DECAYS)) ** 0.02
        return i + 1, (slow * (xp.sum(model.H * (signals @ total @ signals.T)) + jitter), W, L)

    if design.process is None:
        costs, W, L = scan(attempt, 0, len(levels))
        W, L = W[xp.argmin(costs)], L[xp.argmin(costs)]
    else:
        W, L = design.process, gain(design.process)
    return W, L if summary is None else L @ summary
