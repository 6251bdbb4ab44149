"""The stationary Kalman filter."""

import equinox as eqx
from jaxtyping import Bool, Float

from ..errors import SolveError
from ..runtime.arrays import Array, ArrayLike
from ..runtime.precision import precise
from . import matrices
from .dense import product, solve, symmetric
from .equations.diagnosis import unreachable_mode
from .equations.riccati import riccati
from .systems.statespace import SystemLike, as_statespace


class KalmanFilter(eqx.Module):
    """The gains on the innovation `e = y - C x - D u`, and the covariance P of the error in x.

    Sampled, x is the prediction: the next one is `A x + B u + predictor_gain @ e`, and the estimate
    that includes `y` is `x + filter_gain @ e`. In continuous time the two gains are the same.
    """

    predictor_gain: Float[Array, "n p"]
    filter_gain: Float[Array, "n p"]
    P: Float[Array, "n n"]
    ok: Bool[Array, ""]

    def __repr__(self) -> str:
        gains = f"predictor_gain=\n{self.predictor_gain},\nfilter_gain=\n{self.filter_gain}"
        return f"KalmanFilter(ok={self.ok},\n{gains})"


def noise_covariance(
    covariance: ArrayLike, name: str, gain: ArrayLike | None, gain_name: str, size: int
) -> Float[Array, "n n"]:
    """The covariance of `gain @ noise`. The names are those of the two arguments, for errors."""
    if gain is None:
        return matrices.weight(covariance, name, size)
    gain = matrices.matrix(gain, gain_name, rows=size)
    return product(gain, matrices.weight(covariance, name, gain.shape[1]), gain.T)


@precise
def kalman(
    system: SystemLike,
    W: ArrayLike,
    V: ArrayLike,
    *,
    Bw: ArrayLike | None = None,
    Dv: ArrayLike | None = None,
) -> KalmanFilter:
    """The stationary Kalman (1960) filter for `x' = A x + B u + Bw w`, `y = C x + D u + Dv v`.

    `w` and `v` are independent white noises with covariances W and V (intensities, in continuous
    time). `Bw` and `Dv` are by default the identity.
    """
    system = as_statespace(system, "system")
    W = noise_covariance(W, "W", Bw, "Bw", len(system.A))
    V = noise_covariance(V, "V", Dv, "Dv", len(system.C))
    A, C, W, V = matrices.common_precision(system.A, system.C, W, V)
    discrete = system.dt is not None
    try:
        dual = riccati(A.T, C.T, W, V, None, discrete)
    except SolveError as error:
        if mode := unreachable_mode(A.T, C.T, discrete):
            cause = f"(A, C) is not detectable: the mode at {mode} is not stable and not measured"
        else:
            cause = (
                "W must disturb every mode on the stability boundary, and V must not be singular"
            )
        raise SolveError(f"There is no stable Kalman filter: {cause}.") from error
    if not discrete:
        return KalmanFilter(dual.K.T, dual.K.T, dual.P, dual.ok)
    seen = product(C, dual.P)
    return KalmanFilter(dual.K.T, solve(symmetric(product(seen, C.T)) + V, seen).T, dual.P, dual.ok)
