"""Random linear plants whose few costly states hide among louder ones that cost nothing."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.flatten_util import ravel_pytree

import dcontrol as dc


@dataclass(frozen=True)
class Hidden:
    """`x' = A x + B u + w`, `y = C x + v`, and the cost `x'Qx + u'Ru`. W and V are covariances."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    W: np.ndarray
    V: np.ndarray

    def log(self, samples: int, seed: int, gain: Any = None, shake: float = 1.0) -> Any:
        """Under white inputs of deviation `shake`, less `gain @ y` if there is a gain."""
        rng, (n, m) = np.random.default_rng(seed), self.B.shape
        count = samples + 200
        w = rng.standard_normal((count, n)) @ np.linalg.cholesky(self.W).T
        v = rng.standard_normal((count, len(self.C))) * np.sqrt(np.diag(self.V))
        gain = np.zeros((m, len(self.C))) if gain is None else gain
        free = shake * rng.standard_normal((count, m)) - v @ gain.T
        x, push, closed = np.zeros((count, n)), w + free @ self.B.T, self.A - self.B @ gain @ self.C
        for t in range(count - 1):
            x[t + 1] = closed @ x[t] + push[t]
        u = free - x @ (gain @ self.C).T
        cost = np.sum(x @ self.Q * x, 1) + np.sum(u @ self.R * u, 1)
        return dc.Log(u, x @ self.C.T + v, dt=1.0, cost=cost)[200:]

    def floor(self) -> float:
        """The cost of exact LQG."""
        system = dc.StateSpace(self.A, self.B, self.C, dt=1.0)
        return float(dc.lqg(system, self.Q, self.R, self.W, self.V, direct=True).cost)

    def cost(self, law: np.ndarray) -> float:
        """The exact mean cost under the controller `[s', u] = law @ [s, y, 1]`; inf if unstable."""
        (n, m), p = self.B.shape, len(self.C)
        size = len(law) - m
        own, of_y, constant = np.split(law, [size, size + p], axis=1)
        into = scipy.linalg.block_diag(self.B, np.eye(size))[:, np.r_[m : m + size, :m]]
        of_state = np.hstack([of_y @ self.C, own])
        loop = scipy.linalg.block_diag(self.A, np.zeros((size, size))) + into @ of_state
        if np.abs(np.linalg.eigvals(loop)).max() >= 1:
            return np.inf
        noise = of_y @ self.V @ of_y.T
        drive = scipy.linalg.block_diag(self.W, np.zeros((size, size))) + into @ noise @ into.T
        mean = np.linalg.solve(np.eye(n + size) - loop, into @ constant)
        spread = scipy.linalg.solve_discrete_lyapunov(loop, drive)
        u = (of_state @ mean + constant)[size:]
        inputs = (of_state @ spread @ of_state.T + noise)[size:, size:] + u @ u.T
        return float(np.sum(self.Q * (spread + mean @ mean.T)[:n, :n]) + np.sum(self.R * inputs))


def affine_law(policy: Any) -> np.ndarray:
    """The matrix that `Hidden.cost` takes, of a policy whose step is affine."""
    with jax.enable_x64(True):
        y = jnp.asarray(policy.goal.y)
        first = policy.init(y)
        # The rest of a latent LQR's state serves references and integral action.
        acting, unravel = ravel_pytree((first.z, first.memory, first.u))

        def step(point: jax.Array) -> jax.Array:
            z, memory, last = unravel(point[: len(acting)])
            state = first._replace(z=z, memory=memory, u=last)
            state, u = policy.step(state, point[len(acting) :])
            return jnp.concatenate([ravel_pytree((state.z, state.memory, state.u))[0], u])

        zero = jnp.zeros(len(acting) + len(y))
        slope, constant = jax.jit(lambda: (jax.jacrev(step)(zero), step(zero)))()
        return np.column_stack([slope, constant])


def random_plant(
    seed: int,
    states: int = 4,
    distractors: int = 12,
    outputs: int = 32,
    inputs: int = 2,
    rank: int | None = None,
    loudness: float = 5.0,
    sensor: float = 0.3,
    radii: tuple[float, float] = (0.93, 0.98),
    driven: bool = False,
) -> Hidden:
    """Lightly damped states of deviation near 1 under unit inputs, and distractors of `loudness`.

    `rank` is that of Q. The inputs also move the distractors if they are `driven`.
    """
    rng = np.random.default_rng(seed)

    def modes(size: int, radii: tuple[float, float]) -> np.ndarray:
        turns = [[[0, -a], [a, 0]] for a in rng.uniform(0.1, 1.0, size // 2)] + [[[0]]] * (size % 2)
        blocks = [rng.uniform(*radii) * scipy.linalg.expm(np.array(turn)) for turn in turns]
        basis = np.linalg.qr(rng.standard_normal((size, size)))[0]
        return basis @ scipy.linalg.block_diag(np.zeros((0, 0)), *blocks) @ basis.T

    A, D = modes(states, radii), modes(distractors, (0.8, 0.98))
    B = 0.2 * rng.standard_normal((states + distractors, inputs)) / np.sqrt(inputs)
    B[states:] *= driven * loudness
    root = rng.standard_normal((rank or states, states))
    Q = np.eye(states) if rank is None else root.T @ root / rank
    W = scipy.linalg.block_diag(
        0.04 * np.eye(states), loudness**2 * (np.eye(distractors) - D @ D.T)
    )
    return Hidden(
        A=scipy.linalg.block_diag(A, D),
        B=B,
        C=rng.standard_normal((outputs, states + distractors)) / 4,
        Q=scipy.linalg.block_diag(Q, np.zeros_like(D)),
        R=0.1 * np.eye(inputs),
        W=W,
        V=sensor**2 * np.eye(outputs),
    )
