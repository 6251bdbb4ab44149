"""An estimate as a `LatentLQR`, in coordinates whose origin is the cheapest equilibrium."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ...eager import cast, default_float
from ...model.log import Log
from ...model.policy import Goal, assembled
from ...policies.integral import IntegralAction
from ...policies.latent_lqr import LatentLQR
from ...policies.learned import LearnedFrame, LinearObserver, NeuralObserver, NoisyLatentModel
from .estimate import Estimate
from .network import Features
from .regression import regress
from .samples import Samples, Units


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
    observer, model, outputs = found.observer, found.observer.dynamics, units.outputs
    (n, m), k, p = model.B.shape, outputs.basis.shape[1], len(outputs.mean)
    along, z, u = _cheapest_equilibrium(found, samples.R)
    taps = observer.taps.reshape(observer.past + 1, samples.y.shape[1] + m, n).transpose(0, 2, 1)
    of_y, of_u = np.split(taps.sum(0), [-m], axis=1)

    # Where the outputs lie only names the goal. The control law does not depend on it.
    rows = found.rows
    prior = model.advance(found.z[rows], samples.u[rows])
    slope, centre = regress(prior, samples.y[rows + 1, :k], found.found.weights)
    centre = centre + z @ slope

    def offset(centre: np.ndarray) -> np.ndarray:
        sensed = centre if features is None else features.extended(centre[None])[0]
        return observer.kept @ z + of_y @ sensed + of_u @ u + observer.constant - z

    for _ in range(3):
        through = np.stack([offset(centre + 1e-4 * e) - offset(centre) for e in np.eye(k)], 1) / 1e-4
        centre = centre - _inverse(through) @ offset(centre)

    y_goal = outputs.mean + outputs.scale * (centre @ outputs.loadings)
    shifts = along[:n].T @ slope
    shown = through @ shifts.T
    frame = LearnedFrame(
        dt=log.dt,
        goal=Goal(np.zeros(0), units.u_mean + units.u_scale * u, y_goal),
        inputs=log.inputs,
        outputs=log.outputs,
        y_scale=outputs.scale,
        u_scale=units.u_scale,
        low=limits[0],
        high=limits[1],
        angles=np.zeros(p, bool),
        moves=np.vstack([along[n:], (shifts @ outputs.loadings).T]),
        set_points=np.zeros((0, p)),
        nearest=_inverse(shown) @ through @ outputs.basis.T,
    )

    wide, start = np.eye(latent, n), observer.start[0].T
    if features is None:
        taps = np.concatenate([taps[..., :k] @ outputs.basis.T, taps[..., k:]], -1)
        start = start @ outputs.basis.T
    taps = wide @ taps
    parts = (
        (wide @ observer.kept @ wide.T, taps[0], np.eye(latent)),
        taps[1:],
        wide @ offset(centre),
        wide @ start,
    )
    encoder = (
        LinearObserver(*parts)
        if features is None
        else NeuralObserver(*parts, outputs.basis.T, centre, features.trunk, features.top)
    )
    root, tilt = model.F @ z + model.shift, found.root.tilt
    latent_model = NoisyLatentModel(
        A=wide @ model.A @ wide.T,
        B=wide @ model.B,
        F=np.eye(latent, len(root)) @ model.F @ wide.T,
        G=np.linalg.cholesky(samples.R).T,
        q=wide @ (2 * root @ model.F),
        r=2 * samples.R @ u + tilt,
        c=np.asarray(root @ root + u @ samples.R @ u + tilt @ u + found.root.floor),
        root_extra=np.full(latent, 1e-4 * np.linalg.norm(model.F) + 1e-8),
        noise=wide @ model.noise @ wide.T,
    )
    arrays: Any = jax.tree.map(jnp.asarray, cast((encoder, latent_model), default_float()))
    fields = {
        "encoder": arrays[0],
        "model": arrays[1],
        "frame": frame,
        "integral": IntegralAction(np.zeros((0, p)), np.zeros((m, 0))),
        "cost_scale": units.cost_scale,
        "model_dt": log.dt,
    }
    return assembled(LatentLQR, fields)


def _cheapest_equilibrium(found: Estimate, R: np.ndarray) -> tuple[np.ndarray, ...]:
    """A basis of the changes of (z, u) between equilibria, and the z and u of least cost."""
    model = found.observer.dynamics
    n = len(model.A)
    rest = np.hstack([np.eye(n) - model.A, -model.B])
    point, along = np.linalg.pinv(rest) @ model.drift, np.linalg.svd(rest)[2][n:].T
    curvature = scipy.linalg.block_diag(model.F.T @ model.F, R)
    slope = curvature @ point + np.concatenate([model.shift @ model.F, found.root.tilt / 2])
    point = point - along @ np.linalg.lstsq(along.T @ curvature @ along, along.T @ slope)[0]
    return along, point[:n], point[n:]


def _inverse(matrix: np.ndarray) -> np.ndarray:
    return np.linalg.pinv(matrix, 1e-3) if matrix.size else matrix.T
