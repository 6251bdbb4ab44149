"""A predictor as a `LatentLQR`, in coordinates whose origin is the cheapest equilibrium."""

from typing import NamedTuple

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
from ..solvers.least_squares import gauss_newton
from ..solvers.regression import regress
from .network import Features
from .observer import WindowObserver
from .predictor import Predictor
from .samples import Samples

_CUTOFF = 1e-3
"""A direction of the outputs that moves z by less than this share of the most is ignored."""


class _Equilibrium(NamedTuple):
    """The cheapest equilibrium, in the scaled signals."""

    z: np.ndarray
    u: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    """What the observer adds to z there. It is zero unless the outputs are too few to undo it."""
    moves: np.ndarray
    """A basis of the changes of (u, y) between equilibria."""
    nearest: np.ndarray
    """From a change of y to the one in that basis that the observer sees as most alike."""


def as_latent_lqr(
    predictor: Predictor,
    samples: Samples,
    features: Features | None,
    log: Log,
    latent: int,
    limits: tuple[np.ndarray, np.ndarray],
) -> LatentLQR:
    """Coordinates beyond those that were found are always zero."""
    goal, outputs, m = _goal(predictor, samples, features), samples.outputs, len(log.inputs)
    pad, p = np.eye(latent, len(goal.z)), len(log.outputs)
    y = outputs.mean + outputs.scale * (goal.y @ outputs.loadings)
    scaling = WideScaling(
        dt=log.dt,
        goal=Goal(np.zeros(0), samples.u_mean + samples.u_scale * goal.u, y),
        inputs=log.inputs,
        outputs=log.outputs,
        y_scale=outputs.scale,
        u_scale=samples.u_scale,
        low=limits[0],
        high=limits[1],
        angles=np.zeros(p, bool),
        moves=np.vstack([goal.moves[:m], outputs.loadings.T @ goal.moves[m:]]),
        set_points=np.zeros((0, p)),
        held=goal.nearest @ outputs.basis.T,
    )
    encoder = _encoder(predictor.observer, goal, outputs.basis, features, pad)
    parts = encoder, _model(predictor, goal, samples.R, pad)
    encoder, model = jax.tree.map(jnp.asarray, cast(parts, default_float()))
    integral = IntegralAction(np.zeros((0, p)), np.zeros((m, 0)))
    fields = {"encoder": encoder, "model": model, "scaling": scaling, "integral": integral}
    return assembled(LatentLQR, fields | {"cost_scale": samples.cost_scale, "model_dt": log.dt})


def _encoder(
    observer: WindowObserver,
    goal: _Equilibrium,
    basis: np.ndarray,
    features: Features | None,
    pad: np.ndarray,
) -> LinearObserver:
    taps, start, k = pad @ observer.by_lag, pad @ observer.start[0].T, basis.shape[1]
    if features is None:
        taps, start = np.concatenate([taps[..., :k] @ basis.T, taps[..., k:]], -1), start @ basis.T
    readout = (pad @ observer.kept @ pad.T, taps[0], np.eye(len(pad)))
    parts = (taps[1:], pad @ goal.offset, start)
    if features is None:
        return LinearObserver(*parts, readout=readout)
    return NeuralObserver(*parts, basis.T, goal.y, features.trunk, features.top, readout=readout)


def _model(
    predictor: Predictor, goal: _Equilibrium, R: np.ndarray, pad: np.ndarray
) -> NoisyLatentModel:
    model, u, r = predictor.observer.dynamics, goal.u, predictor.cost_model.r
    s, size = model.F @ goal.z + model.shift, len(pad)
    return NoisyLatentModel(
        A=pad @ model.A @ pad.T,
        B=pad @ model.B,
        F=np.linalg.qr(np.vstack([model.F @ pad.T, np.zeros((size, size))])).R,
        G=np.linalg.cholesky(R).T,
        q=pad @ (2 * s @ model.F),
        r=2 * R @ u + r,
        c=np.asarray(s @ s + u @ R @ u + r @ u + predictor.cost_model.floor),
        root_extra=np.full(size, 1e-4 * np.linalg.norm(model.F) + 1e-8),
        noise=pad @ model.noise @ pad.T,
    )


def _goal(predictor: Predictor, samples: Samples, features: Features | None) -> _Equilibrium:
    """Its outputs only name the goal and place references: the law does not depend on them."""
    observer, rows, k = predictor.observer, predictor.rows, samples.outputs.basis.shape[1]
    basis, z, u = _cheapest_equilibrium(predictor, samples.R)
    away = observer.dynamics.advance(predictor.z[rows], samples.u[rows]) - z
    # Without squares, the goal's cosine would be the mean cosine of the region.
    if predictor.realisation.nonlinear:
        first, second = np.triu_indices(min(len(z), 12))
        away = np.hstack([away, away[:, first] * away[:, second]])
    slope, y = regress(away, samples.y[rows + 1, :k], predictor.realisation.weights)
    of_y, of_u = np.split(observer.by_lag.sum(0), [-len(u)], axis=1)

    def offset(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With its Jacobian."""
        points = y + 1e-4 * np.eye(k + 1, k, -1)
        added = (points if features is None else features.extended(points)) @ of_y.T
        value = observer.kept @ z + added[0] + of_u @ u + observer.constant - z
        return value, (added[1:] - added[0]).T / 1e-4

    y = gauss_newton(offset, y, 3, _CUTOFF)
    (value, jacobian), shifts = offset(y), slope[: len(z)].T @ basis[: len(z)]
    nearest = np.linalg.pinv(jacobian @ shifts, _CUTOFF) @ jacobian
    return _Equilibrium(z, u, y, value, np.vstack([basis[len(z) :], shifts]), nearest)


def _cheapest_equilibrium(predictor: Predictor, R: np.ndarray) -> tuple[np.ndarray, ...]:
    """A basis of the changes of (z, u) between equilibria, and the z and u of least cost."""
    model = predictor.observer.dynamics
    n = len(model.A)
    balance = np.hstack([np.eye(n) - model.A, -model.B])
    point, basis = np.linalg.pinv(balance) @ model.drift, np.linalg.svd(balance)[2][n:].T
    curvature = np.asarray(scipy.linalg.block_diag(model.F.T @ model.F, R))
    slope = curvature @ point + np.concatenate([model.shift @ model.F, predictor.cost_model.r / 2])
    point = point - basis @ np.linalg.lstsq(basis.T @ curvature @ basis, basis.T @ slope)[0]
    return basis, point[:n], point[n:]
