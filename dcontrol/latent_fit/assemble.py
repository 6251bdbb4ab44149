"""An estimate as a `LatentLQR`, in coordinates whose origin is the cheapest equilibrium."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ..model.log import Log
from ..model.policy import Goal
from ..policies.integral import IntegralAction
from ..policies.latent.fitted import LinearObserver, NeuralObserver, NoisyLatentModel
from ..policies.latent.lqr import LatentLQR
from ..policies.scaling import WideScaling
from ..runtime.arrays import cast
from ..runtime.precision import default_float
from ..runtime.trees import assembled
from ..solvers.regression import regress
from .estimate import Estimate
from .network import Features
from .samples import Samples, Units


class _Rest(NamedTuple):
    """The cheapest equilibrium, in the scaled signals."""

    z: np.ndarray
    u: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    """What the observer adds to z there. It is zero unless the outputs are too few to undo it."""
    along: np.ndarray
    """A basis of the changes of (u, y) between equilibria."""
    nearest: np.ndarray
    """From a change of y to the one in that basis that the observer sees as most alike."""


def as_latent_lqr(
    found: Estimate,
    samples: Samples,
    units: Units,
    features: Features | None,
    *,
    log: Log,
    latent: int,
    limits: tuple[np.ndarray, np.ndarray],
) -> LatentLQR:
    """Coordinates beyond those that were found are always zero."""
    rest, outputs, m = _rest(found, samples, units, features), units.outputs, len(log.inputs)
    wide, p = np.eye(latent, len(rest.z)), len(log.outputs)
    y = outputs.mean + outputs.scale * (rest.y @ outputs.loadings)
    scaling = WideScaling(
        dt=log.dt,
        goal=Goal(np.zeros(0), units.u_mean + units.u_scale * rest.u, y),
        inputs=log.inputs,
        outputs=log.outputs,
        y_scale=outputs.scale,
        u_scale=units.u_scale,
        low=limits[0],
        high=limits[1],
        angles=np.zeros(p, bool),
        moves=np.vstack([rest.along[:m], outputs.loadings.T @ rest.along[m:]]),
        set_points=np.zeros((0, p)),
        held=rest.nearest @ outputs.basis.T,
    )
    parts = (
        _encoder(found, rest, outputs.basis, features, wide),
        _model(found, rest, samples, wide),
    )
    encoder, model = jax.tree.map(jnp.asarray, cast(parts, default_float()))
    fields: dict[str, Any] = {
        "encoder": encoder,
        "model": model,
        "scaling": scaling,
        "integral": IntegralAction(np.zeros((0, p)), np.zeros((m, 0))),
        "cost_scale": units.cost_scale,
        "model_dt": log.dt,
    }
    return assembled(LatentLQR, fields)


def _encoder(
    found: Estimate, rest: _Rest, basis: np.ndarray, features: Features | None, wide: np.ndarray
) -> LinearObserver:
    observer, k = found.observer, basis.shape[1]
    taps, start = wide @ observer.by_lag, wide @ observer.start[0].T
    if features is None:
        taps, start = np.concatenate([taps[..., :k] @ basis.T, taps[..., k:]], -1), start @ basis.T
    readout = (wide @ observer.kept @ wide.T, taps[0], np.eye(len(wide)))
    parts = (taps[1:], wide @ rest.offset, start)
    if features is None:
        return LinearObserver(*parts, readout=readout)
    return NeuralObserver(*parts, basis.T, rest.y, features.trunk, features.top, readout=readout)


def _model(found: Estimate, rest: _Rest, samples: Samples, wide: np.ndarray) -> NoisyLatentModel:
    model, R, u, tilt = found.observer.dynamics, samples.R, rest.u, found.root.tilt
    root, size = model.F @ rest.z + model.shift, len(wide)
    return NoisyLatentModel(
        A=wide @ model.A @ wide.T,
        B=wide @ model.B,
        F=np.linalg.qr(np.vstack([model.F @ wide.T, np.zeros((size, size))]), mode="r"),
        G=np.linalg.cholesky(R).T,
        q=wide @ (2 * root @ model.F),
        r=2 * R @ u + tilt,
        c=np.asarray(root @ root + u @ R @ u + tilt @ u + found.root.floor),
        root_extra=np.full(size, 1e-4 * np.linalg.norm(model.F) + 1e-8),
        noise=wide @ model.noise @ wide.T,
    )


def _rest(found: Estimate, samples: Samples, units: Units, features: Features | None) -> _Rest:
    """Its outputs only name the goal and place references: the law does not depend on them."""
    observer, rows, k = found.observer, found.rows, units.outputs.basis.shape[1]
    along, z, u = _cheapest_equilibrium(found, samples.R)
    away = observer.dynamics.advance(found.z[rows], samples.u[rows]) - z
    if found.found.curved:  # Else the goal's cosine would be the mean cosine of the region.
        first, second = np.triu_indices(min(len(z), 12))
        away = np.hstack([away, away[:, first] * away[:, second]])
    slope, y = regress(away, samples.y[rows + 1, :k], found.found.weights)
    of_y, of_u = np.split(observer.by_lag.sum(0), [-len(u)], axis=1)

    def offset(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With its Jacobian."""
        points = y + 1e-4 * np.eye(k + 1, k, -1)
        added = (points if features is None else features.extended(points)) @ of_y.T
        value = observer.kept @ z + added[0] + of_u @ u + observer.constant - z
        return value, (added[1:] - added[0]).T / 1e-4

    for _ in range(3):
        value, jacobian = offset(y)
        y = y - _inverse(jacobian) @ value
    (value, jacobian), shifts = offset(y), slope[: len(z)].T @ along[: len(z)]
    nearest = _inverse(jacobian @ shifts) @ jacobian
    return _Rest(z, u, y, value, np.vstack([along[len(z) :], shifts]), nearest)


def _cheapest_equilibrium(found: Estimate, R: np.ndarray) -> tuple[np.ndarray, ...]:
    """A basis of the changes of (z, u) between equilibria, and the z and u of least cost."""
    model = found.observer.dynamics
    n = len(model.A)
    rest = np.hstack([np.eye(n) - model.A, -model.B])
    point, along = np.linalg.pinv(rest) @ model.drift, np.linalg.svd(rest)[2][n:].T
    curvature = np.asarray(scipy.linalg.block_diag(model.F.T @ model.F, R))
    slope = curvature @ point + np.concatenate([model.shift @ model.F, found.root.tilt / 2])
    point = point - along @ np.linalg.lstsq(along.T @ curvature @ along, along.T @ slope)[0]
    return along, point[:n], point[n:]


def _inverse(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.pinv(matrix, 1e-3) if matrix.size else matrix.T
