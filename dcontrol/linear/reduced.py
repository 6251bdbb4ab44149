"""The best linear controller of a given order, by descent on the closed-loop cost.

Its stationary points solve the optimal projection equations (Hyland and Bernstein, 1984). They are
not unique, so several starts are tried: truncations of the full controller, balanced in three ways.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy
import scipy.linalg
from jaxtyping import Float

from ..errors import SolveError
from ..runtime.arrays import Array, Scalar
from .dense import blocks, module, product
from .equations.lyapunov import stable_solution
from .response.frequency import eigenvalues
from .systems.connections import Realization


class LQGProblem(NamedTuple):
    """A plant with no feedthrough, the weight H on (x, u), and the noise covariances."""

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    C: Float[Array, "p n"]
    H: Float[Array, "n+m n+m"]
    W: Float[Array, "n n"]
    V: Float[Array, "p p"]
    discrete: bool


def _packed(controller: Realization) -> Array:
    return blocks([controller.D, controller.C], [controller.B, controller.A])


def _unpacked(problem: LQGProblem, F: Array) -> Realization:
    m, p = problem.B.shape[1], len(problem.C)
    return Realization(F[m:, p:], F[m:, :p], F[:m, p:], F[:m, :p])


class _Augmented:
    """The controller as one static gain F from (y, its state) to (u, its next state)."""

    def __init__(self, problem: LQGProblem, order: int) -> None:
        A, B, C, H, W, V, self.discrete = problem
        xp, (n, m), p = module(*problem[:6]), B.shape, len(C)
        extra = (0, order)
        self.A, self.W, self.V = xp.pad(A, extra), xp.pad(W, extra), xp.pad(V, extra)
        self.B = xp.pad(B, extra) + scipy.linalg.block_diag(np.zeros((n, m)), np.eye(order))
        self.C = xp.pad(C, extra) + scipy.linalg.block_diag(np.zeros((p, n)), np.eye(order))
        self.Q, self.S, self.R = (xp.pad(part, extra) for part in (H[:n, :n], H[:n, n:], H[n:, n:]))

    def closed(self, F: Array) -> tuple[Array, Array, Array, Array]:
        """Its dynamics, the noise into it, the weight on it, and the cost of direct noise."""
        into, gain = product(self.B, F), product(F, self.C)
        cross = product(self.S, gain)
        return (
            self.A + product(into, self.C),
            self.W + product(into, self.V, into.T),
            self.Q + cross + cross.T + product(gain.T, self.R, gain),
            (product(self.R, F, self.V) * F).sum(),
        )

    def growth(self, F: Array) -> float:
        poles = eigenvalues(self.closed(F)[0])
        return np.log(np.abs(poles).max() + 1e-300) if self.discrete else np.real(poles).max()

    def gramians(self, F: Array, damping: float) -> tuple[Array, ...]:
        """The covariance and the cost-to-go, with every pole damped by `damping`."""
        A, noise, weight, _ = self.closed(F)
        A = A * np.exp(-damping) if self.discrete else A - damping * np.eye(len(A))
        return A, *(stable_solution(M, N, self.discrete) for M, N in ((A, noise), (A.T, weight)))

    def cost_and_gradient(self, F: Array, damping: float) -> tuple[Array, Array]:
        *_, weight, direct = self.closed(F)
        A, X, P = self.gramians(F, damping)
        moved = np.exp(-damping) * P @ A if self.discrete else P
        of_state = self.B.T @ moved + self.S.T + self.R @ F @ self.C
        of_noise = self.B.T @ P @ self.B + self.R * self.discrete
        return np.vdot(X, weight) + direct, 2 * (of_state @ X @ self.C.T + of_noise @ F @ self.V)


def stationary_cost(problem: LQGProblem, controller: Realization) -> Array:
    """The mean stage cost under a controller; NaN if the loop is unstable. Differentiable."""
    A, noise, weight, direct = _Augmented(problem, len(controller.A)).closed(_packed(controller))
    A, noise = (module(A, noise).asarray(M, weight.dtype) for M in (A, noise))
    return (stable_solution(A, noise, problem.discrete) * weight).sum() + direct


def balanced_truncation(
    controller: Realization, gramians: Iterable[Array], order: int
) -> Realization:
    """Balanced truncation (Moore, 1981) by a controllability and an observability Gramian."""

    def root(M: Array) -> np.ndarray:
        values, vectors = scipy.linalg.eigh((M + M.T) / 2)
        return vectors * np.sqrt(np.maximum(values, 1e-16 * np.abs(values).max() + 1e-150))

    right, left = map(root, gramians)
    U, sizes, Vh = scipy.linalg.svd(left.T @ right)
    scale = sizes[:order] ** -0.5
    to, back = (left @ U[:, :order] * scale).T, right @ Vh[:order].T * scale
    return Realization(
        to @ controller.A @ back, to @ controller.B, controller.C @ back, controller.D
    )


def _by_closed_loop(
    problem: LQGProblem, controller: Realization, order: int, damping: float = 0.0
) -> Realization:
    k = len(controller.A)
    _, X, P = _Augmented(problem, k).gramians(_packed(controller), damping)
    return balanced_truncation(controller, (X[-k:, -k:], P[-k:, -k:]), order)


def _starts(
    problem: LQGProblem, full: Realization, riccati: list[Array], order: int
) -> Iterator[Realization]:
    yield _by_closed_loop(problem, full, order)
    yield balanced_truncation(full, riccati, order)
    A, B, C, *_ = full
    own = [stable_solution(M, N @ N.T, problem.discrete) for M, N in ((A, B), (A.T, C.T))]
    if np.isfinite(own).all():
        yield balanced_truncation(full, own, order)
    # One state at a time, each time with a short descent: this follows one family of optima down.
    stepwise = full
    for k in np.unique(np.linspace(order, len(A) - 1, 6).round().astype(int))[::-1]:
        stepwise = _by_closed_loop(problem, stepwise, int(k))
        if k > order and (stepwise := _optimum(problem, stepwise, 150)) is None:
            return
    yield stepwise


def _descent(
    problem: LQGProblem, start: Realization, damping: float, steps: int
) -> tuple[Realization, float]:
    """BFGS in balanced coordinates. Also returns the relative size of the gradient that is left."""
    order = len(start.A)
    loop = _Augmented(problem, order)
    with contextlib.suppress(ValueError, np.linalg.LinAlgError):
        balanced = _by_closed_loop(problem, start, order, damping)
        start = balanced if loop.growth(_packed(balanced)) < damping else start
    first = _packed(start)
    _, X, P = loop.gramians(first, damping)
    level = loop.cost_and_gradient(first, damping)[0]
    if not 0 < level < np.inf:
        return start, np.inf
    # Each entry is scaled by the cost's curvature in it, as far as that is quickly known.
    rows, columns = np.diag(loop.B.T @ P @ loop.B + loop.R), np.diag(loop.C @ X @ loop.C.T + loop.V)
    unit = np.sqrt(level / (np.abs(np.outer(rows, columns)) + 1e-12 * level))
    if not start.D.any():
        unit[: len(start.D), : start.D.shape[1]] = 0

    def objective(moves: np.ndarray) -> tuple[Scalar, Array]:
        cost, slope = loop.cost_and_gradient(first + unit * moves.reshape(unit.shape), damping)
        if not (0 < cost < np.inf and np.isfinite(slope).all()):
            return 1e3, np.zeros_like(moves)
        return np.log(cost / level), (slope * unit).ravel() / cost

    method = "BFGS" if unit.size < 300 else "L-BFGS-B"
    options = {"maxiter": steps, "gtol": 1e-9}
    result = scipy.optimize.minimize(
        objective, np.zeros(unit.size), jac=True, method=method, options=options
    )
    return _unpacked(problem, first + unit * result.x.reshape(unit.shape)), np.abs(result.jac).max()


def _optimum(problem: LQGProblem, controller: Realization, steps: int) -> Realization | None:
    """A local optimum. An unstable start is first made stable, by easing off an added damping."""
    loop, damping = _Augmented(problem, len(controller.A)), np.inf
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


def reduced_controller(
    problem: LQGProblem, full: Realization, riccati: list[Array], order: int
) -> Realization:
    """`riccati` is the filter's and the regulator's Riccati solution."""
    with np.errstate(all="ignore"):
        found = [_optimum(problem, start, 400) for start in _starts(problem, full, riccati, order)]
        stable = [controller for controller in found if controller is not None]
        rng = np.random.default_rng(0)
        for _ in range(12):
            if not stable:
                mixing = rng.normal(size=(2, len(full.A), order))
                start = balanced_truncation(full, mixing @ mixing.mT, order)
                stable = [k for k in [_optimum(problem, start, 400)] if k is not None]
        if not stable:
            raise SolveError(
                f"No stabilising controller of order {order} was found, and there may be none. "
                "Raise `order`."
            )
        best = min(stable, key=lambda controller: float(stationary_cost(problem, controller)))
        return _optimum(problem, best, 4000) or best
