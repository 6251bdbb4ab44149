"""Features of the outputs in which the plant is nearer to linear, learned by predicting costs."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from ..policies.network import Trunk
from ..runtime.arrays import Array, cast
from ..runtime.jit import jit
from ..runtime.trees import take
from ..solvers.regression import covariance, regress, whitener
from ..solvers.stochastic import minimise
from .predictor import Predictor
from .realisation import Dynamics
from .samples import HORIZON, Samples

_BATCH, _STEPS, _EPOCHS = 256, 250, 16
_RATE = optax.cosine_decay_schedule(5e-3, _STEPS * _EPOCHS)
_OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(_RATE))

_Batch: TypeAlias = tuple[Array, Array, Array]
"""For each row, its window, and the inputs and costs that follow."""


class Features(NamedTuple):
    trunk: Trunk
    top: np.ndarray

    def extended(self, y: np.ndarray) -> np.ndarray:
        """The rows of components, each followed by its features."""
        with jax.enable_x64(True):
            hidden = np.asarray(_hidden(cast(self.trunk, np.float64), y))
        return np.hstack([y, hidden @ self.top.T])


class _Model(NamedTuple):
    """`z = [features, outputs, inputs] @ taps` over a window, then the latent model."""

    trunk: Trunk
    top: Array
    taps: Array
    constant: Array
    dynamics: Dynamics
    r: Array
    floors: Array


def learn_features(
    samples: Samples, linear: Predictor, size: int, hidden: list[int], rng: np.random.Generator
) -> Features:
    """Adam on the error of the costs' square roots, from the linear fit, with early stopping."""
    past = max(1, min(linear.observer.past, 3))
    rows = samples.training(past, 1)
    trunk = Trunk(samples.y.shape[1], hidden, rng)
    model: PyTree = cast(_initial(samples, linear, past, size, trunk, rng), np.float32)
    inputs, costs = samples.ahead(rows)
    window = samples.window(past, rows).reshape(len(rows), past + 1, -1)
    lowest = min(linear.cost_model.floor, float(np.nanquantile(costs, 0.01)))
    data = cast((window, inputs, costs - lowest), np.float32)
    aside = np.arange(len(rows)) * 50 // len(rows) % 10 == 0
    held_out = take(data, np.flatnonzero(aside)[:: 1 + aside.sum() // 4096])
    data = jax.tree.map(lambda a: jnp.asarray(a[~aside]), data)
    state, best, least = _OPTIMISER.init(model), model, np.inf
    for _ in range(_EPOCHS):
        picks = rng.integers(len(data[0]), size=(_STEPS, _BATCH), dtype=np.int32)
        model, state, loss = _epoch(model, state, data, picks, held_out)
        if loss < least:
            best, least = model, loss
    raw = Features(best.trunk, np.asarray(best.top, float))
    own = raw.extended(samples.y[rows])[:, samples.y.shape[1] :]
    return Features(best.trunk, whitener(covariance(own)[1]).T @ raw.top)


def _initial(
    samples: Samples, fit: Predictor, past: int, size: int, trunk: Trunk, rng: np.random.Generator
) -> _Model:
    """The linear fit. The coordinates that it did not use start small and random."""
    model, rows, width = fit.observer.dynamics, samples.training(past, 1), len(trunk.biases[-1])
    pad = np.eye(size, len(model.A))
    spare = np.eye(size) - pad @ pad.T
    taps, constant = regress(samples.window(past, rows), fit.z[rows])
    spread = np.sqrt(np.mean(fit.z[rows] ** 2, 0)).max(initial=1.0)
    of_features = np.eye((past + 1) * size, size).reshape(past + 1, size, size)
    taps = (taps @ pad.T / spread).reshape(past + 1, -1, size)
    F = np.eye(size, len(model.F)) @ model.F @ pad.T * spread
    top = rng.normal(0, 0.1 / np.sqrt(width), (size, width))
    dynamics = model._replace(
        A=pad @ model.A @ pad.T + 0.9 * spare,
        B=pad @ model.B / spread + spare @ rng.normal(0, 0.05, (size, samples.u.shape[1])),
        drift=pad @ model.drift / spread,
        F=F + rng.normal(0, 0.03, F.shape),
        shift=np.eye(size, len(model.F)) @ model.shift,
    )
    taps, constant = np.concatenate([of_features, taps], 1), pad @ constant / spread
    return _Model(trunk, top, taps, constant, dynamics, fit.cost_model.r, np.full(HORIZON, 0.2))


@jit
def _hidden(trunk: Trunk, y: Array) -> Array:
    return jax.vmap(trunk)(y)


def _loss(model: _Model, batch: _Batch) -> Array:
    def one(window: Array, inputs: Array, costs: Array) -> Array:
        features = jax.vmap(model.trunk)(window[:, : -inputs.shape[1]]) @ model.top.T
        z = jnp.einsum("li,lij->j", jnp.concatenate([features, window], 1), model.taps)
        z, levels = z + model.constant, []
        for u in jnp.unstack(inputs):
            levels.append(jnp.sum((model.dynamics.F @ z + model.dynamics.shift) ** 2))
            z = model.dynamics.advance(z, u)
        wanted = jnp.maximum(jnp.nan_to_num(costs) - inputs @ model.r, 0)
        errors = jnp.sqrt(jnp.stack(levels) + model.floors**2 + 0.01) - jnp.sqrt(wanted + 0.01)
        return jnp.mean(jnp.where(jnp.isnan(costs), 0, errors**2))

    return jnp.mean(jax.vmap(one)(*batch))


@jit
def _epoch(
    model: _Model, state: optax.OptState, data: _Batch, picks: Array, held_out: _Batch
) -> tuple[_Model, optax.OptState, Array]:
    model, state = minimise(lambda m, i: _loss(m, take(data, i)), model, picks, _OPTIMISER, state)
    return model, state, _loss(model, held_out)
