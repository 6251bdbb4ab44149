import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

import dcontrol as dc

BOTH = pytest.mark.parametrize(
    ("solver", "peer"),
    [(dc.dare, scipy.linalg.solve_discrete_are), (dc.care, scipy.linalg.solve_continuous_are)],
)


def problem(seed, n=4, m=2):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(n + m, n + m))
    H = root @ root.T + 0.1 * np.eye(n + m)
    return (
        rng.normal(size=(n, n)) / n**0.5,
        rng.normal(size=(n, m)),
        H[:n, :n],
        H[n:, n:],
        H[:n, n:],
    )


def error(P, X):
    return np.linalg.norm(P - X) / np.linalg.norm(X)


def test_benchmark_collections(reference_data):
    for case in reference_data("riccati.json"):
        solver = getattr(dc, case["kind"])
        A, B, Q, R, X = (np.array(case[k]) for k in "ABQRX")
        if case["on_boundary"]:
            with pytest.raises(dc.SolveError, match="boundary"):
                solver(A, B, Q, R)
            continue
        found = solver(A, B, Q, R, case.get("S"))
        if case["scipy_rel_err"] is not None:
            bound = max(1e-11, 10 * min(case["scipy_rel_err"], case["slycot_rel_err"]))
            assert error(found.P, X) <= bound, case["name"]
        else:
            terms = [A.T @ found.P, found.P @ A, -found.K.T @ R @ found.K, Q]
            assert np.linalg.norm(sum(terms)) <= 1e-12 * sum(map(np.linalg.norm, terms)), case[
                "name"
            ]
            assert np.linalg.eigvals(A - B @ found.K).real.max() < 0


@BOTH
def test_random_rotated_and_rescaled_problems(solver, peer):
    for seed in range(60):
        n, m = 1 + seed % 9, 1 + seed % 3
        A, B, Q, R, S = problem(seed, n, m)
        X = peer(A, B, Q, R, s=S)
        rng = np.random.default_rng(seed)
        T = np.linalg.qr(rng.normal(size=(n, n)))[0] * 10 ** rng.uniform(-6, 6, n)
        U, level = np.diag(10 ** rng.uniform(-5, 5, m)), 10 ** rng.uniform(-10, 10)
        back = np.linalg.inv(T)
        found = solver(
            back @ A @ T, back @ B @ U, level * T.T @ Q @ T, level * U @ R @ U, level * T.T @ S @ U
        )
        assert found.P.dtype == np.float64
        assert error(back.T @ found.P @ back / level, X) < 1e-8, seed


@BOTH
@pytest.mark.parametrize("n", [3, 11])
def test_traced_in_float32_and_in_a_batch_with_bad_samples(solver, peer, n):
    batch = [
        np.array(part, np.float32) for part in zip(*(problem(s, n) for s in range(6)), strict=True)
    ]
    batch[0][1], batch[1][1] = 2 * np.eye(n), 0
    batch[0][2, 0, 0] = np.nan
    batch[2][3, 0, 1] += 1
    found = jax.jit(jax.vmap(solver))(*batch)
    assert found.P.dtype == np.float32
    assert found.ok.tolist() == [True, False, False, False, True, True]
    assert np.isnan(found.P[1:4]).all() and np.isnan(found.K[1:4]).all()
    for i in (0, 4, 5):
        *matrices, S = (part[i].astype(float) for part in batch)
        assert error(found.P[i], peer(*matrices, s=S)) < 1e-4


def test_special_cases():
    assert pytest.approx(3, rel=1e-14) == dc.dare(2, 1, 0, 1).P
    assert pytest.approx(2, rel=1e-14) == dc.care(1, 1, 0, 1).P
    assert pytest.approx(0, abs=1e-20) == dc.dare(0.5, 1, 0, 1).P
    deadbeat = dc.dare([[1, 1], [0, 1]], [0, 1], np.diag([1, 0]), 0)
    np.testing.assert_allclose(deadbeat.K, [[1, 2]], atol=1e-12)
    detectable = (np.diag([1.5, 0.5]), np.ones((2, 1)), np.diag([1.0, 0]), np.eye(1))
    indefinite = (np.diag([0.9, 0.2]), np.ones((2, 1)), np.diag([1.0, -0.1]), np.eye(1))
    singular = (np.eye(3, k=1), np.eye(3)[:, 2:], np.eye(3), np.eye(1))
    for case in (detectable, indefinite, singular):
        assert error(dc.dare(*case).P, scipy.linalg.solve_discrete_are(*case)) < 1e-12


@pytest.mark.parametrize(("solver", "edge"), [(dc.dare, 1.0), (dc.care, 0.0)])
def test_problems_without_a_solution_are_named_in_any_coordinates(solver, edge):
    for seed in range(400):
        rng = np.random.default_rng(seed)
        T = np.linalg.qr(rng.normal(size=(3, 3)))[0] if seed else np.eye(3)
        rest = edge - rng.uniform(0.2, 0.9, 2)
        with pytest.raises(dc.SolveError, match="not stabilisable"):
            solver(T @ np.diag([edge + 0.5 * (seed % 2), *rest]) @ T.T, T @ [0, 1, 1], np.eye(3), 1)
        with pytest.raises(dc.SolveError, match="on the stability boundary"):
            solver(T @ np.diag([edge, *rest]) @ T.T, T @ [1, 1, 1], T @ np.diag([0, 1, 1]) @ T.T, 1)
    with pytest.raises(dc.SolveError, match="boundary"):
        solver([[edge, 1], [0, edge]], [0, 1], np.zeros((2, 2)), 1)
    with pytest.raises(dc.SolveError, match="boundary"):
        solver([[edge, 1], [0, edge]], [0, 1], np.diag([0, 1]), 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[np.nan]], 1, 1, 1), "`A` contains NaN"),
        ((np.eye(2), [1, 1], [[1, 1], [0, 1]], 1), "`Q` is not symmetric"),
        ((np.eye(2), np.ones((3, 1)), np.eye(2), 1), "`B` must have shape"),
        ((np.ones((2, 3)), 1, 1, 1), "`A` must be a square"),
        ((1j, 1, 1, 1), "`A` must be an array of real"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(dc.InputError, match=message):
        dc.dare(*arguments)


@pytest.mark.parametrize("solver", [dc.dare, dc.care])
def test_first_and_second_derivatives_in_both_modes(solver, x64):
    @jax.jit
    def solution(A, B, Q, R, S):
        found = solver(A, B, (Q + Q.T) / 2, (R + R.T) / 2, S)
        return found.P, found.K

    check_grads(solution, problem(1, 3), order=2, atol=1e-4, rtol=1e-4, eps=1e-6)


def test_a_batch_of_gradients_keeps_a_bad_sample_to_itself(x64):
    gradient = jax.jit(jax.vmap(jax.grad(lambda a, b: dc.dare(a, b, 1.0, 1.0).K.sum())))
    found = gradient(jnp.array([2.0, 2.0]), jnp.array([1.0, 0.0]))
    step = (dc.dare(2 + 1e-6, 1, 1, 1).K - dc.dare(2 - 1e-6, 1, 1, 1).K).item() / 2e-6
    assert found[0] == pytest.approx(step, rel=1e-7)
    assert np.isnan(found[1])


def test_the_gradient_holds_no_array_larger_than_a_few_matrices():
    n = 24
    A, B, Q, R, _ = (M.astype(np.float32) for M in problem(0, n))
    compiled = jax.jit(jax.grad(lambda A: dc.dare(A, B, Q, R).P.sum())).lower(A).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * 4 * n**2


@pytest.mark.parametrize(
    ("solve", "arguments"),
    [(lambda *parts: dc.dare(*parts).P, problem(2, 2)), (dc.dlyap, (problem(2, 2)[0], np.eye(2)))],
)
def test_a_result_does_not_depend_on_how_often_it_was_asked_for(solve, arguments):
    assert len({solve(*arguments).tobytes() for _ in range(2100)}) == 1
