"""How far the bounded errors of flat spots can keep a stable loop from its equilibrium."""

import numpy as np

from ..equilibrium import OperatingPoint

_SAMPLES = 64


def ripple(steady: OperatingPoint, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on the loop's state and on u: the l1 norm of the impulse response from each error.

    `errors` bounds additions to (the next state, u, y).
    """
    J, basis, size = steady.local.jacobian, steady.basis, len(steady.basis)
    inputs = len(steady.local.sample.u)
    if len(errors) != J.shape[1]:  # A few mixtures stand for many outputs: each gets the largest.
        errors, of_outputs = np.split(errors, [size + inputs])
        errors = np.pad(errors, (0, J.shape[1] - len(errors)), constant_values=of_outputs.max())
    entering = np.hstack([np.eye(size + inputs, size), J[: size + inputs, size:]])
    entering[size:, size : size + inputs] += np.eye(inputs)
    entering = entering[:, errors > 0] * errors[errors > 0]
    A, response = basis.T @ steady.local.A @ basis, basis.T @ entering[:size]
    C = np.vstack([basis, J[size : size + inputs, :size] @ basis])
    total = np.r_[np.zeros(size), np.abs(entering[size:]).sum(1)]
    # A slow response is sampled at strides that double, each sample standing for its stride.
    for stride in np.r_[1, 2.0 ** np.arange(40)]:
        A, before = A @ A if stride > 1 else A, total.copy()
        for _ in range(_SAMPLES):
            total += stride * np.abs(C @ response).sum(1)
            response = A @ response
        if np.all(total - before <= 1e-3 * total) and stride * _SAMPLES > size:
            break
    return total[:size], total[size:]
