"""The LQR and Kalman filter of a task's local model: where every trained policy starts."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import scipy.linalg

from ..errors import InputError, SolveError
from ..linear.diagnosis import unreachable_mode
from ..linear.riccati import dare
from ..model.signals import WIDE
from ..model.task import Task
from ..runtime.arrays import is_eager
from ..runtime.jit import jit
from .local_model import LocalModel, first_model, sample_episodes, with_cost

_DECAYS = 6.0
"""Time constants in an episode for a mode to count as fast enough."""


@dataclass(frozen=True)
class LocalDesign:
    """An LQR on the state of `model` followed by the integrals of `integrated @ y`.

    `Q` is the cost's own weight; `extra` is added to its diagonal to make the loop settle.
    `moves @ held` maps a change of the wanted output to that of the equilibrium's (u, y).
    `obstacle` says why no controller can stabilise the plant, if that is so.
    """

    model: LocalModel
    A: np.ndarray
    B: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    extra: np.ndarray
    K: np.ndarray
    P: np.ndarray
    integrated: np.ndarray
    moves: np.ndarray
    held: np.ndarray
    obstacle: str | None

    @property
    def radius(self) -> float:
        return _radius(self.A - self.B @ self.K)

    @property
    def pace(self) -> float:
        """The share of its size by which the state typically changes in one sample."""
        closed, spread = self.A - self.B @ self.K, np.eye(len(self.A))
        moves = np.abs(scipy.linalg.eigvals(closed - spread))
        return float(np.clip(np.median(moves), 1e-4, 0.3))


def _radius(M: np.ndarray) -> float:
    return float(np.abs(scipy.linalg.eigvals(M)).max())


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


def moments(closed: np.ndarray, start: np.ndarray, noise: np.ndarray, steps: int) -> np.ndarray:
    """The second moment of the state at each step."""
    found = [start]
    for _ in range(min(steps, 1000)):
        found.append(closed @ found[-1] @ closed.T + noise)
    return np.array(found)


def _regulator(model: LocalModel, integrated: np.ndarray, horizon: int) -> LocalDesign:
    size, count = len(model.A), len(integrated)
    A = np.asarray(scipy.linalg.block_diag(model.A, np.eye(count)))
    A[size:, :size] = integrated @ model.C
    B = np.pad(model.B, ((0, count), (0, 0)))
    Q, R = np.pad(model.H[:size, :size], (0, count)), model.H[size:, size:]
    S = np.pad(model.H[:size, size:], ((0, count), (0, 0)))
    # A free input would get a gain that only an exact, unlimited plant can take.
    R = R + np.diag(np.where(np.diag(R) < 1e-9, 1e-4, 1e-9 * np.diag(R)))
    start = np.pad(model.start + horizon * model.process + 1e-6 * np.eye(size), (0, count))

    def design(state_weight: float, integral_weight: float) -> LocalDesign:
        extra = np.concatenate([np.full(size, state_weight), np.full(count, integral_weight)])
        solution = dare(A, B, Q + np.diag(extra), R, S)
        K, P = np.asarray(solution.K), np.asarray(solution.P)
        unknown = np.zeros(0)
        return LocalDesign(model, A, B, Q, R, extra, K, P, integrated, unknown, unknown, None)

    def fast(design: LocalDesign) -> bool:
        return design.radius**horizon < np.exp(-_DECAYS)

    if count:
        # The gentlest integral action that settles in time, or nearly as fast as any.
        options = [design(1e-6, weight) for weight in np.logspace(-3, 5, 17) / horizon**2]
        rates = [-np.log(max(option.radius, 1e-9)) * horizon for option in options]
        enough = min(1.5 * _DECAYS, 0.8 * max(rates))
        return next(option for option, rate in zip(options, rates, strict=True) if rate >= enough)
    # A mode that the cost ignores must still settle, where that is almost free.
    best = design(1e-8, 0)
    least = np.sum(best.P * start)
    for weight in np.logspace(-6, -1, 6):
        if fast(best):
            break
        option = design(weight, 0)
        K, own = option.K, Q - S @ option.K - option.K.T @ S.T
        cost = scipy.linalg.solve_discrete_lyapunov((A - B @ K).T, own + K.T @ R @ K)
        if np.sum(cost * start) > 1.002 * least and best.radius**horizon < 0.5:
            break
        best = option if option.radius < best.radius**1.05 else best
    return best


def equilibria(model: LocalModel) -> tuple[np.ndarray, np.ndarray]:
    """The directions in which the equilibrium can move: their (x, u), and their y."""
    size = len(model.A)
    still = np.hstack([model.A - np.eye(size), model.B])
    still /= np.maximum(np.abs(still).max(1, keepdims=True), 1e-300)
    along = scipy.linalg.null_space(still, rcond=1e-10)
    return along, model.C @ along[:size]


def _held_outputs(model: LocalModel, task: Task) -> np.ndarray:
    """The combinations of scaled outputs that a set point or integral action holds."""
    _, outputs = equilibria(model)
    n, m = len(task.goal.x), len(task.goal.u)
    rows = outputs.T * (np.abs(model.C[:, :n]) @ np.diag(model.H)[:n] + 1e-6)
    if task.tracked is not None and len(task.tracked):
        of_x, _, of_y = np.split(np.asarray(task.tracked), [n, n + m], axis=1)
        wanted = of_y * model.y_scale + of_x * model.x_scale[:n] @ np.linalg.pinv(model.C)[:n]
        wanted /= np.maximum(np.linalg.norm(wanted, axis=1, keepdims=True), 1e-300)
        if np.linalg.matrix_rank(wanted @ outputs, 1e-6) == len(wanted):
            return wanted
    directions, sizes, _ = scipy.linalg.svd(rows @ outputs)
    rows = directions[:, sizes > 1e-12].T[:m] @ rows
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def local_design(task: Task, integral: bool | None = None) -> LocalDesign:
    """The design for a task. Integral action is on by default where the holding input moves."""
    if not isinstance(task, Task):
        raise InputError(f"`task` must be a dc.Task, not a {type(task).__name__}.")
    if not is_eager():
        raise InputError("Make a policy outside jit, vmap and grad; then pass it in.")
    with jax.enable_x64(True):
        model = first_model(task)
        obstacle, none = _obstacle(model, task), np.zeros((0, len(model.C)))
        if obstacle:
            model = replace(model, A=0.98 * model.A / max(1, _radius(model.A)))
        try:
            model = _sized_by_response(_regulator(model, none, task.horizon), task)
            held = _held_outputs(model, task)
            on = bool(model.holding.any()) if integral is None else integral
            design = _regulator(model, held if on else none, task.horizon)
        except SolveError as error:
            raise InputError(f"The plant cannot be stabilised at its goal. {error}") from error
        along, outputs = equilibria(model)
        moves = np.vstack([along[len(model.A) :], outputs]) @ np.linalg.pinv(held @ outputs)
        return replace(_with_unit_integrals(design), moves=moves, held=held, obstacle=obstacle)


def _sized_by_response(design: LocalDesign, task: Task) -> LocalModel:
    """The model in units of the peaks of its own closed loop."""
    model, K = design.model, design.K
    pushed = model.B * model.holding
    noise = model.process + pushed @ pushed.T
    if not (model.start.any() or noise.any()):
        return model
    spread = moments(model.A - model.B @ K, model.start, noise, task.horizon)
    x = np.sqrt(np.einsum("tii->ti", spread).max(0))
    u = np.sqrt(np.einsum("ai,tij,aj->ta", K, spread, K, optimize=True).max(0))
    low, high = task.plant.input_limits
    limited = np.isfinite(high - low)
    # Limits cut that response short, though not in proportion.
    x = np.maximum(x / u[limited].max(initial=1) ** 0.35, np.sqrt(np.diag(model.start)))
    x = np.maximum(x, 1e-3)
    u = np.maximum(np.maximum(u, model.holding), 1e-2 * u.max() + 1e-9)
    u = np.where(limited, np.minimum(2 * u, 1), u)
    x[len(task.goal.x) :] = np.tile(u, task.plant.signals.held)
    model = with_cost(model.rescaled(x, u), task)
    # An output with no slope at the goal, such as a cosine, still moves.
    episodes, _ = sample_episodes(task, 256)
    seen = np.asarray(_outputs(task, episodes.x0)) - np.asarray(task.goal.y)
    flat, moved = np.abs(model.C).max(1) == 0, np.sqrt(np.mean(seen**2, 0))
    y = np.where(flat & (moved > 0), moved / model.y_scale, 1)
    return replace(model, y_scale=model.y_scale * y, sensor=model.sensor / y**2)


@jit(brief=True)
def _outputs(task: Task, x: jax.Array) -> jax.Array:
    return jax.vmap(lambda x: task.plant.measure(x, task.goal.u))(x)


def _with_unit_integrals(design: LocalDesign) -> LocalDesign:
    """The design with each integral in units that give a unit of input."""
    size = len(design.model.A)
    unit = np.concatenate([np.ones(size), 1 / np.linalg.norm(design.K[:, size:], axis=0)])
    return replace(
        design,
        A=design.A * unit / unit[:, None],
        extra=design.extra * unit**2,
        K=design.K * unit,
        P=design.P * np.outer(unit, unit),
        integrated=design.integrated / unit[size:, None],
    )


def filter_noise(design: LocalDesign, horizon: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The process and sensor covariances to design an estimator for, and its filter gain."""
    W, L = filter_gain(design, horizon)
    return W, np.diag(_sensor_variances(design.model)), L


def _sensor_variances(model: LocalModel) -> np.ndarray:
    return model.sensor + 0.003**2


def lqg_loop(
    design: LocalDesign, kept: np.ndarray, sensed: np.ndarray, process: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The loop of (x, the error of its prediction), and the covariance that drives it.

    For the filter gain L, `kept` is I - L C, and `sensed` is the covariance of L times the noise.
    """
    A, B = design.model.A, design.model.B
    acting = B @ design.K[:, : len(A)]
    closed = np.block([[A - acting, acting @ kept], [np.zeros_like(A), A @ kept]])
    through = np.vstack([acting, A])
    return closed, np.kron(np.ones((2, 2)), process) + through @ sensed @ through.T


def filter_gain(design: LocalDesign, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The process covariance to design an estimator for, and its filter gain.

    The plant's own noise may be zero, so some is added: as much as gives the least cost from
    unknown starts, with sensors that are taken to be good to 0.3% of their range at best.
    """
    model = design.model
    A, B, C, size = model.A, model.B, model.C, len(model.A)
    variances, summary = _sensor_variances(model), None
    if len(C) > WIDE:
        # Many outputs tell no more of the state than one combination of them for each state.
        directions, C = np.linalg.qr(C / np.sqrt(variances)[:, None])
        variances, summary = np.ones(len(C)), directions.T / np.sqrt(variances)
    V = np.diag(variances)
    K, options = design.K[:, :size], []
    for level in np.logspace(-3, 0, 7):
        W = model.process + level**2 * (B @ B.T + design.pace**2 * np.eye(size))
        spread = np.asarray(dare(A.T, C.T, W, V).P)
        L = np.linalg.solve(C @ spread @ C.T + V, C @ spread).T
        kept = np.eye(size) - L @ C
        unseen = np.vstack([np.eye(size), np.eye(size) - np.linalg.pinv(C) @ C])
        upset = model.process + (B * model.holding) @ (B * model.holding).T
        closed, noise = lqg_loop(design, kept, L @ V @ L.T, upset)
        total = moments(closed, unseen @ model.start @ unseen.T, noise, horizon).sum(0)
        signals = np.block([[np.eye(size), np.zeros_like(A)], [-K, K @ kept]])
        jitter = horizon * np.trace(design.R @ K @ L @ V @ L.T @ K.T)
        slow = max(1.0, _radius(A @ kept) ** horizon * np.exp(_DECAYS)) ** 0.02
        options.append((slow * (np.sum(model.H * (signals @ total @ signals.T)) + jitter), W, L))
    _, W, L = min(options, key=lambda option: option[0])
    return W, L if summary is None else L @ summary
