"""The best linear controller of a given order, by descent on the closed-loop cost.

Its stationary points are the solutions of the optimal projection equations. They are not unique,
so several starts are tried: truncations of the full LQG controller, balanced in three ways.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from ..errors import SolveError
from .dense import module, product
from .frequency import Matrices, eigenvalues
from .lyapunov import stable_solution


class LQGProblem(NamedTuple):
    """A plant with no feedthrough, the weight H on (x, u), and the noise covariances."""

    A: Any
    B: Any
    C: Any
    H: Any
    W: Any
    V: Any
    discrete: bool


def _packed(controller: Matrices) -> Any:
    A, B, C, D = controller
    xp = module(*controller)
    return xp.vstack([xp.hstack([D, C]), xp.hstack([B, A])])


def _unpacked(problem: LQGProblem, F: np.ndarray) -> Matrices:
    m, p = problem.B.shape[1], len(problem.C)
    return Matrices(F[m:, p:], F[m:, :p], F[:m, p:], F[:m, :p])


class _Loop:
    """The controller as one static gain F from (y, its state) to (u, its next state)."""

    def __init__(self, problem: LQGProblem, order: int) -> None:
        A, B, C, H, W, V, self.discrete = problem
        xp, (n, m), p = module(*problem[:6]), B.shape, len(C)
        extra = (0, order)
        self.A, self.W, self.V = xp.pad(A, extra), xp.pad(W, extra), xp.pad(V, extra)
        self.B = xp.pad(B, extra) + scipy.linalg.block_diag(np.zeros((n, m)), np.eye(order))
        self.C = xp.pad(C, extra) + scipy.linalg.block_diag(np.zeros((p, n)), np.eye(order))
        self.Q, self.S, self.R = (xp.pad(part, extra) for part in (H[:n, :n], H[:n, n:], H[n:, n:]))

    def closed(self, F: Any) -> tuple[Any, Any, Any, Any]:
        """Its dynamics, the noise into it, the weight on it, and the cost of direct noise."""
        into, gain = product(self.B, F), product(F, self.C)
        cross = product(self.S, gain)
        return (
            self.A + product(into, self.C),
            self.W + product(into, self.V, into.T),
            self.Q + cross + cross.T + product(gain.T, self.R, gain),
            (product(self.R, F, self.V) * F).sum(),
        )

    def growth(self, F: np.ndarray) -> float:
        poles = eigenvalues(self.closed(F)[0])
        return float(
            np.log(np.abs(poles).max() + 1e-300) if self.discrete else np.real(poles).max()
        )

    def gramians(self, F: np.ndarray, damping: float) -> tuple[np.ndarray, ...]:
        """The covariance and the cost-to-go, with every pole damped by `damping`."""
        A, noise, weight, _ = self.closed(F)
        A = A * np.exp(-damping) if self.discrete else A - damping * np.eye(len(A))
        return A, *(stable_solution(M, N, self.discrete) for M, N in ((A, noise), (A.T, weight)))

    def cost_and_slope(self, F: np.ndarray, damping: float) -> tuple[float, np.ndarray]:
        *_, weight, direct = self.closed(F)
        A, X, P = self.gramians(F, damping)
        moved = np.exp(-damping) * P @ A if self.discrete else P
        of_state = self.B.T @ moved + self.S.T + self.R @ F @ self.C
        of_noise = self.B.T @ P @ self.B + self.R * self.discrete
        return np.vdot(X, weight) + direct, 2 * (of_state @ X @ self.C.T + of_noise @ F @ self.V)


def stationary_cost(problem: LQGProblem, controller: Matrices) -> Any:
    """The mean stage cost under a controller; NaN if the loop is unstable. Differentiable."""
    A, noise, weight, direct = _Loop(problem, len(controller.A)).closed(_packed(controller))
    A, noise = (module(A, noise).asarray(M, weight.dtype) for M in (A, noise))
    return (stable_solution(A, noise, problem.discrete) * weight).sum() + direct


def balanced_truncation(controller: Matrices, reach: Any, sight: Any, order: int) -> Matrices:
    """The `order` directions that matter most by these two Gramians, scaled to make them equal."""

    def root(M: np.ndarray) -> np.ndarray:
        values, vectors = scipy.linalg.eigh((M + M.T) / 2)
        return vectors * np.sqrt(np.maximum(values, 1e-16 * np.abs(values).max() + 1e-150))

    right, left = root(reach), root(sight)
    U, sizes, Vh = scipy.linalg.svd(left.T @ right)
    scale = sizes[:order] ** -0.5
    to, back = (left @ U[:, :order] * scale).T, right @ Vh[:order].T * scale
    return Matrices(to @ controller.A @ back, to @ controller.B, controller.C @ back, controller.D)


def _by_closed_loop(
    problem: LQGProblem, controller: Matrices, order: int, damping: float = 0.0
) -> Matrices:
    k = len(controller.A)
    _, X, P = _Loop(problem, k).gramians(_packed(controller), damping)
    return balanced_truncation(controller, X[-k:, -k:], P[-k:, -k:], order)


def _starts(problem: LQGProblem, full: Matrices, riccati: Any, order: int) -> Iterator[Matrices]:
    yield _by_closed_loop(problem, full, order)
    yield balanced_truncation(full, *riccati, order=order)
    A, B, C, _ = full
    own = [stable_solution(M, N @ N.T, problem.discrete) for M, N in ((A, B), (A.T, C.T))]
    if np.isfinite(own).all():
        yield balanced_truncation(full, *own, order=order)
    # One state at a time, each time with a short descent: this follows one family of optima down.
    stepwise = full
    for k in np.unique(np.linspace(order, len(A) - 1, 6).round().astype(int))[::-1]:
        stepwise = _by_closed_loop(problem, stepwise, int(k))
        if k > order and (stepwise := _optimum(problem, stepwise, 150)) is None:
            return
    yield stepwise


def _descent(
    problem: LQGProblem, start: Matrices, damping: float, steps: int
) -> tuple[Matrices, float]:
    """BFGS in balanced coordinates. Also returns the relative size of the gradient that is left."""
    order = len(start.A)
    loop = _Loop(problem, order)
    with contextlib.suppress(ValueError, np.linalg.LinAlgError):
        balanced = _by_closed_loop(problem, start, order, damping)
        start = balanced if loop.growth(_packed(balanced)) < damping else start
    first = _packed(start)
    _, X, P = loop.gramians(first, damping)
    level = loop.cost_and_slope(first, damping)[0]
    if not 0 < level < np.inf:
        return start, np.inf
    # Each entry is scaled by the cost's curvature in it, as far as that is quickly known.
    rows, columns = np.diag(loop.B.T @ P @ loop.B + loop.R), np.diag(loop.C @ X @ loop.C.T + loop.V)
    unit = np.sqrt(level / (np.abs(np.outer(rows, columns)) + 1e-12 * level))
    if not start.D.any():
        unit[: len(start.D), : start.D.shape[1]] = 0

    def objective(moves: np.ndarray) -> tuple[float, np.ndarray]:
        cost, slope = loop.cost_and_slope(first + unit * moves.reshape(unit.shape), damping)
        if not (0 < cost < np.inf and np.isfinite(slope).all()):
            return 1e3, np.zeros_like(moves)
        return np.log(cost / level), (slope * unit).ravel() / cost

    method = "BFGS" if unit.size < 300 else "L-BFGS-B"
    options = {"maxiter": steps, "gtol": 1e-9}
    result = scipy.optimize.minimize(
        objective, np.zeros(unit.size), jac=True, method=method, options=options
    )
    return _unpacked(problem, first + unit * result.x.reshape(unit.shape)), float(
        np.abs(result.jac).max()
    )


def _optimum(problem: LQGProblem, controller: Matrices, steps: int) -> Matrices | None:
    """A local optimum. An unstable start is first made stable, by easing off an added damping."""
    loop, damping = _Loop(problem, len(controller.A)), np.inf
    for _ in range(40):
        if (growth := loop.growth(_packed(controller))) < -1e-9:
            break
        if damping - growth < 1e-4 * growth:  # The poles follow the damping no further.
            return None
        damping = min(1.5 * growth + 1e-6, growth + 0.3 * (damping - growth))
        controller, _ = _descent(problem, controller, damping, 40)
    else:
        return None
    for _ in range(-(-steps // 200)):
        controller, slope = _descent(problem, controller, 0.0, min(steps, 200))
        if slope < 1e-6:
            break
    return controller


def reduced_controller(problem: LQGProblem, full: Matrices, riccati: Any, order: int) -> Matrices:
    """`riccati` is the filter's and the regulator's Riccati solution."""
    with np.errstate(all="ignore"):
        found = [_optimum(problem, start, 400) for start in _starts(problem, full, riccati, order)]
        stable = [controller for controller in found if controller is not None]
        rng = np.random.default_rng(0)
        for _ in range(12):
            if not stable:
                mixing = rng.normal(size=(2, len(full.A), order))
                start = balanced_truncation(full, *(M @ M.T for M in mixing), order=order)
                stable = [k for k in [_optimum(problem, start, 400)] if k is not None]
        if not stable:
            raise SolveError(
                f"No stabilising controller of order {order} was found, and there may be none. "
                "Raise `order`."
            )
        best = min(stable, key=lambda controller: stationary_cost(problem, controller))
        return _optimum(problem, best, 4000) or best
