"""Features of the outputs in which the plant is nearer to linear, learned by predicting costs."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..policies.network import Trunk
from ..runtime.arrays import Array, cast
from ..runtime.jit import jit
from ..solvers.regression import covariance, regress, whitener
from .estimate import Estimate
from .samples import HORIZON, Samples

_BATCH, _STEPS, _LOOKS = 256, 250, 16
_OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(5e-3, _STEPS * _LOOKS))
)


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
    A: Array
    B: Array
    drift: Array
    F: Array
    shift: Array
    tilt: Array
    floors: Array


class _Batch(NamedTuple):
    window: Array
    inputs: Array
    costs: Array


def learn_features(
    samples: Samples, linear: Estimate, size: int, hidden: tuple[int, ...], rng: np.random.Generator
) -> Features:
    """Adam on the error of the costs' square roots, several steps ahead, from the linear fit."""
    past = max(1, min(linear.observer.past, 3))
    rows = samples.training(past, 1)
    model: Any = cast(_first(samples, linear, rows, past, size, hidden, rng), np.float32)
    inputs, costs = samples.ahead(rows)
    window = samples.window(past, rows).reshape(len(rows), past + 1, -1)
    lowest = min(linear.root.floor, float(np.nanquantile(costs, 0.01)))
    data = cast(_Batch(window, inputs, costs - lowest), np.float32)
    aside = np.arange(len(rows)) * 50 // len(rows) % 10 == 0
    check = jax.tree.map(lambda a: a[aside][:: 1 + aside.sum() // 4096], data)
    data = jax.tree.map(lambda a: jnp.asarray(a[~aside]), data)
    state, best, least = _OPTIMISER.init(model), model, np.inf
    for _ in range(_LOOKS):
        picks = rng.integers(len(data.costs), size=(_STEPS, _BATCH), dtype=np.int32)
        model, state, loss = _descend(model, state, data, picks, check)
        if loss < least:
            best, least = model, loss
    raw = Features(best.trunk, np.asarray(best.top, float))
    own = raw.extended(samples.y[rows])[:, samples.y.shape[1] :]
    return Features(best.trunk, whitener(covariance(own, np.ones(len(own)))[1]).T @ raw.top)


def _first(
    samples: Samples,
    linear: Estimate,
    rows: np.ndarray,
    past: int,
    size: int,
    hidden: tuple[int, ...],
    rng: np.random.Generator,
) -> _Model:
    """The linear fit. The coordinates that it did not use start small and random."""
    model, k = linear.observer.dynamics, samples.y.shape[1]
    wide = np.eye(size, len(model.A))
    spare = np.eye(size) - wide @ wide.T
    taps, constant = regress(samples.window(past, rows), linear.z[rows], np.ones(len(rows)))
    spread = np.sqrt(np.mean(linear.z[rows] ** 2, 0)).max(initial=1.0)
    of_features = np.zeros((past + 1, size, size))
    of_features[0] = np.eye(size)
    taps = (taps @ wide.T / spread).reshape(past + 1, -1, size)
    trunk = Trunk(k, hidden, rng)
    F = np.eye(size, len(model.F)) @ model.F @ wide.T * spread
    return _Model(
        trunk=trunk,
        top=rng.normal(0, 0.1 / np.sqrt(hidden[-1]), (size, hidden[-1])),
        taps=np.concatenate([of_features, taps], 1),
        constant=wide @ constant / spread,
        A=wide @ model.A @ wide.T + 0.9 * spare,
        B=wide @ model.B / spread + spare @ rng.normal(0, 0.05, (size, samples.u.shape[1])),
        drift=wide @ model.drift / spread,
        F=F + rng.normal(0, 0.03, F.shape),
        shift=np.eye(size, len(model.F)) @ model.shift,
        tilt=linear.root.tilt,
        floors=np.full(HORIZON, 0.2),
    )


@jit
def _hidden(trunk: Trunk, y: Array) -> Array:
    return jax.vmap(trunk)(y)


def _loss(model: _Model, batch: _Batch) -> Array:
    def one(window: Array, inputs: Array, costs: Array) -> Array:
        features = jax.vmap(model.trunk)(window[:, : -inputs.shape[1]]) @ model.top.T
        z = jnp.einsum("li,lij->j", jnp.concatenate([features, window], 1), model.taps)
        z, levels = z + model.constant, []
        for u in inputs:
            levels.append(jnp.sum((model.F @ z + model.shift) ** 2))
            z = model.A @ z + model.B @ u + model.drift
        wanted = jnp.maximum(jnp.nan_to_num(costs) - inputs @ model.tilt, 0)
        missed = jnp.sqrt(jnp.stack(levels) + model.floors**2 + 0.01) - jnp.sqrt(wanted + 0.01)
        return jnp.mean(jnp.where(jnp.isnan(costs), 0, missed**2))

    return jnp.mean(jax.vmap(one)(*batch))


@jit
def _descend(model: _Model, state: Any, data: _Batch, picks: Array, check: _Batch) -> Any:
    def step(carry: Any, rows: Array) -> tuple[Any, None]:
        model, state = carry
        slope = jax.grad(_loss)(model, jax.tree.map(lambda a: a[rows], data))
        change, state = _OPTIMISER.update(slope, state, model)
        return (optax.apply_updates(model, change), state), None

    model, state = lax.scan(step, (model, state), picks)[0]
    return model, state, _loss(model, check)


def with_features(samples: Samples, features: Features) -> Samples:
    return dataclasses.replace(samples, y=features.extended(samples.y))
