"""Linear dynamics and a quadratic cost in the latent space, and their Riccati gain."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from ...design.local_design import LocalDesign
from ...linear.dense import blocks, module, product
from ...linear.equations.riccati import RiccatiSolution, dare
from ...runtime.arrays import Array, cast, is_concrete
from ...runtime.registry import stored


@stored("LatentModel", added=("root_effort",))
class LatentModel(eqx.Module):
    """`z' = A z + B u`, with the stage cost `|F z|^2 + |G u|^2 + q'z + r'u + c`, all scaled.

    The gain's Q is `F'F + diag(extra)`. The extra weight is no part of the predicted cost: it
    makes integrals and modes that the cost ignores settle. Likewise R is `G'G + E'E`, where E is
    `root_effort` or None: that weight buys margins.
    """

    A: Array
    B: Array
    F: Array
    G: Array
    q: Array
    r: Array
    c: Array
    root_extra: Array
    gain: Array | None = None
    """K, once `solved` has found it. A stored policy never has it, so it cannot go stale."""
    root_effort: Array | None = None

    def weights(self) -> tuple[Array, Array]:
        """Q and R."""
        extra = module(self.root_extra).diag(self.root_extra**2)
        G = self.G if self.root_effort is None else blocks([self.G], [self.root_effort])
        return product(self.F.T, self.F) + extra, product(G.T, G)

    def solution(self) -> RiccatiSolution:
        """For known numbers it is found in float64, and only once."""
        if not is_concrete(self):
            return dare(self.A, self.B, *self.weights())
        G = self.G if self.root_effort is None else np.vstack([self.G, self.root_effort])
        parts = (self.A, self.B, self.F, G, self.root_extra)
        return _known_solution(*((a.shape, np.asarray(a, float).tobytes()) for a in parts))

    def solved(self) -> "LatentModel":
        """The model with its gain."""
        return self if self.gain is not None else dataclasses.replace(self, gain=self.solution().K)

    def stage_cost(self, z: Array, u: Array) -> Array:
        return (
            jnp.sum((self.F @ z) ** 2)
            + jnp.sum((self.G @ u) ** 2)
            + self.q @ z
            + self.r @ u
            + self.c
        )

    def predict(self, z: Array, inputs: Array) -> tuple[Array, Array]:
        """The latent state after each input, and the cost of each stage."""

        def step(z: Array, u: Array) -> tuple[Array, tuple[Array, Array]]:
            after = self.A @ z + self.B @ u
            return after, (after, self.stage_cost(z, u))

        return lax.scan(step, z, inputs)[1]


@functools.lru_cache(maxsize=64)
def _known_solution(*parts: tuple[tuple[int, ...], bytes]) -> RiccatiSolution:
    A, B, F, G, root_extra = (np.frombuffer(data).reshape(shape) for shape, data in parts)
    with jax.core.eval_context():
        return dare(A, B, F.T @ F + np.diag(root_extra**2), G.T @ G)


def _root(M: np.ndarray) -> np.ndarray:
    values, vectors = scipy.linalg.eigh(M)
    return (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T


def embedding(design: LocalDesign, latent: int) -> np.ndarray:
    """The map from the local state to `latent` coordinates: itself, or what costs most of it."""
    size = len(design.A)
    if latent >= size:
        return np.eye(latent, size)
    matters = np.hstack([design.K.T, scipy.linalg.eigh(design.P)[1][:, ::-1]])
    return np.linalg.qr(matters)[0][:, :latent].T


def _root_extra(design: LocalDesign, embed: np.ndarray) -> np.ndarray:
    back = np.linalg.pinv(embed)
    return np.sqrt((back**2).T @ design.extra + 1e-8 * (1 - np.diag(embed @ back)).clip(0))


def detuned(
    model: LatentModel, design: LocalDesign, other: LocalDesign, embed: np.ndarray
) -> LatentModel:
    """The model of `design`, solved with the weights of the `other`."""
    weights = {"root_extra": _root_extra(other, embed), "root_effort": _root(other.R - design.R)}
    return dataclasses.replace(model, gain=None, **weights).solved()


def from_design(design: LocalDesign, embed: np.ndarray, rng: np.random.Generator) -> LatentModel:
    """The local model in the coordinates `z = embed @ x`. The remainder of z decays on its own."""
    back = np.linalg.pinv(embed)
    latent, m = len(embed), design.B.shape[1]
    spare = np.eye(latent) - embed @ back
    mixing = rng.normal(0, latent**-0.5, (2, latent, latent))
    turning = design.pace * 0.5 * (mixing[0] - mixing[0].T)
    fading = (1 - design.pace / 2) * scipy.linalg.expm(spare @ turning @ spare)
    model = LatentModel(
        A=embed @ design.A @ back + spare @ fading,
        B=embed @ design.B,
        F=_root(back.T @ design.Q @ back) + 0.1 * spare @ mixing[1] @ spare,
        G=_root(design.R),
        q=np.zeros(latent),
        r=np.zeros(m),
        c=np.zeros(()),
        root_extra=_root_extra(design, embed),
    )
    return cast(model, np.float64)
