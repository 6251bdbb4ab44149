"""Closed loops with long shift registers, laid out as the linearisation of a plant's is."""

import numpy as np

import dcontrol as dc
from dcontrol.analysis.margins.linear_loop import LinearLoop
from dcontrol.linear.response.frequency import Matrices

DT = 0.01


def lags(inputs, samples, seed=0):
    """Coupled second-order lags, about as slow as their delay."""
    rng, n = np.random.default_rng(seed), 2 * inputs
    rates = rng.uniform(1, 4, n) / (samples * DT)
    A = np.diag(rates[:inputs], inputs) - np.diag(rates)
    B = (
        np.eye(n, inputs, -inputs)
        * rates[:, None]
        @ (np.eye(inputs) + rng.uniform(0, 0.3, (inputs, inputs)))
    )
    return dc.StateSpace(A, B, np.eye(inputs, n)).sample(DT)


def under_pi(inputs, samples, gain=1.0, seed=0):
    """The open loop of `lags` with its delay, under a PI controller on each output."""
    eye, plant = np.eye(inputs), lags(inputs, samples, seed)
    pi = dc.StateSpace(eye, 0.2 * eye / samples, gain * eye, 0.3 * gain * eye, dt=DT)
    return pi * dc.StateSpace(plant.A, plant.B, plant.C, dt=DT, delay=samples * DT)


def predicted(plant, K, samples, model=None):
    """`u = -K x(k + samples)`, predicted by `model` from a register of the policy's own."""
    model, (n, m) = model or plant, plant.B.shape
    line = samples * m
    size, ahead, weights = n + 2 * line, K, []
    for _ in range(samples):
        weights.append(ahead @ model.B)
        ahead = ahead @ model.A
    law = -np.hstack([ahead, np.zeros((m, line)), *weights])
    A = np.zeros((size, size))
    A[:n, :n], A[:n, n + line - m : n + line] = plant.A, plant.B
    for first in (n, n + line):
        A[first : first + m] = law
        A[range(first + m, first + line), range(first, first + line - m)] = 1
    A[np.diag_indices(size)] -= 1
    B = np.zeros((size, m + n))
    B[n : n + m, :m] = np.eye(m)
    B[n : n + m, m:] = B[n + line : n + line + m, m:] = -ahead
    D = np.block([[np.zeros((m, m)), -ahead], [np.zeros((n, m + n))]])
    closed = Matrices(A, B, np.vstack([law, np.eye(n, size)]), D)
    return LinearLoop(
        closed, DT, *(tuple(f"{s}{i}" for i in range(k)) for s, k in (("u", m), ("y", n)))
    )
