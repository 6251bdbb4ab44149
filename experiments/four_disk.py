"""Optimal reduced-order control of Enns' four-disk plant, beside balanced truncation.

    python experiments/four_disk.py

Each cell is the optimal controller's cost, then that of the truncated full LQG controller, both
over the full-order cost. Truncation keeps the controller's unstable part and balances the rest.
"""

import time

import numpy as np
import scipy.linalg

import dcontrol as dc

NOISE_LEVELS = (0.01, 0.1, 1, 10, 100, 1000, 2000)
ORDERS = range(2, 8)

A = np.eye(8, k=-1)
A[0] = [-0.161, -6.004, -0.58215, -9.9835, -0.40727, -3.982, 0, 0]
B = np.eye(8, 1)
C = np.array([[0, 0, 0.0064432, 0.0023196, 0.071252, 1.0002, 0.10455, 0.99551]])
H = np.array([[0, 0, 0, 0, 0.55, 11, 1.32, 18]])
Q = 1e-6 * H.T @ H


def design(q: float, order: int | None = None) -> dc.StateSpace:
    return dc.lqg(dc.StateSpace(A, B, C), Q, 1, q * B @ B.T, 1, order=order).controller


def cost(a: np.ndarray, b: np.ndarray, c: np.ndarray, q: float) -> float:
    """The stationary cost under a controller, by SciPy; infinite if the loop is unstable."""
    closed = np.block([[A, B @ c], [b @ C, a]])
    if np.linalg.eigvals(closed).real.max() >= 0:
        return np.inf
    noise, weight = (scipy.linalg.block_diag(*p) for p in ((q * B @ B.T, b @ b.T), (Q, c.T @ c)))
    return float(np.trace(scipy.linalg.solve_continuous_lyapunov(closed, -noise) @ weight))


def matrices(system: dc.StateSpace) -> list[np.ndarray]:
    return [np.asarray(M) for M in (system.A, system.B, system.C)]


def truncated(full: dc.StateSpace, order: int) -> list[np.ndarray] | None:
    a, b, c = matrices(full)
    T, Z, stable = scipy.linalg.schur(a, sort="lhp")
    keep = order - (len(a) - stable)
    if keep < 0:
        return None
    split = np.eye(len(a))
    if stable < len(a):
        corner = T[:stable, :stable], -T[stable:, stable:], -T[:stable, stable:]
        split[:stable, stable:] = scipy.linalg.solve_sylvester(*corner)
    back = Z @ split
    to = np.linalg.inv(back)
    inner, into, out = T[:stable, :stable], (to @ b)[:stable], (c @ back)[:, :stable]
    reach = scipy.linalg.solve_continuous_lyapunov(inner, -into @ into.T)
    sight = scipy.linalg.solve_continuous_lyapunov(inner.T, -out.T @ out)
    values, vectors = np.linalg.eig(reach @ sight)
    vectors = vectors[:, np.argsort(-values.real)].real
    to = np.vstack([np.linalg.inv(vectors)[:keep] @ to[:stable], to[stable:]])
    back = np.hstack([back[:, :stable] @ vectors[:, :keep], back[:, stable:]])
    return [to @ a @ back, to @ b, c @ back]


def slope(controller: list[np.ndarray], q: float) -> float:
    """The largest relative change of the cost for a relative change of one matrix."""
    found = 0.0
    for which, M in enumerate(controller):
        gradient = []
        for move in np.eye(M.size).reshape(-1, *M.shape) * 1e-7 * np.linalg.norm(M):
            ends = ([*controller[:which], M + s * move, *controller[which + 1 :]] for s in (1, -1))
            gradient.append(np.subtract(*(cost(*end, q) for end in ends)) / 2e-7)
        found = max(found, float(np.linalg.norm(gradient)) / cost(*controller, q))
    return found


def main() -> None:
    print("| q | full order |", " | ".join(f"order {k}" for k in ORDERS), "|")
    print("|---" * (len(ORDERS) + 2) + "|")
    worst_slope, wins, seconds = 0.0, 0, []
    for q in NOISE_LEVELS:
        full, cells = design(q), []
        least = cost(*matrices(full), q)
        for order in ORDERS:
            start = time.perf_counter()
            optimal = matrices(design(q, order))
            seconds.append(time.perf_counter() - start)
            cut = truncated(full, order)
            ours, theirs = cost(*optimal, q), np.inf if cut is None else cost(*cut, q)
            worst_slope = max(worst_slope, slope(optimal, q))
            wins += ours < np.inf and ours <= theirs
            other = "unstable" if theirs == np.inf else f"{theirs / least:.4f}"
            cells.append(f"{ours / least:.4f} / {other}")
        print(f"| {q:g} | {least:.6g} |", " | ".join(cells), "|", flush=True)
    print(f"Stable and no costlier than truncation: {wins} of {len(seconds)}")
    print(f"Largest relative gradient: {worst_slope:.1e}")
    print(f"Seconds for a design: median {np.median(seconds):.1f}, most {max(seconds):.1f}")


if __name__ == "__main__":
    main()
