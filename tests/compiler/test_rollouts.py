"""Batches of episodes and their derivatives, against plain `vmap` of `scan`."""

import ctypes
import shutil
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dcontrol.compiler.backends import reference
from dcontrol.compiler.backends.llvm import launch, machine, runtime
from dcontrol.compiler.backends.llvm.module import module
from dcontrol.compiler.rollouts import adjoint, kernels
from dcontrol.compiler.rollouts.episodes import Episodes
from dcontrol.runtime import cores
from tests.compiler.harness import AARCH64, AVX2, on


@jax.custom_vjp
def doubled_gradient(x):
    return x


doubled_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def substeps(x, w):
    return lax.scan(lambda c, _: (c + jnp.sin(c) * w[0] / 4, None), x, length=5)[0]


STEPS = {
    "network": lambda x, w: jnp.tanh(w.T @ jnp.tanh(w @ x)) + jnp.sin(x[0]) * jnp.cos(x) / 3,
    "custom rules": lambda x, w: jax.nn.relu(doubled_gradient(x) * w[0]) + jax.nn.softplus(x) / 3,
    "branch and index": lambda x, w: (
        lax.cond(x[0] > 0, lambda: x * w[0], lambda: jnp.cumsum(x) / 9) * x[jnp.argmax(x)]
    ),
    "substeps": substeps,
    "shared solve": lambda x, w: jnp.linalg.eigh(w.T @ w)[0][-1] / 9 * x + (w.T @ w) @ x / 9,
}


@pytest.fixture
def graphs(monkeypatch):
    """The graph of each kernel that was compiled; None if it had none."""
    found, kinds = [], (kernels.Forward, kernels.Backward)

    def watched(original):
        def graph(self):
            found.append(None)
            found[-1] = original(self)
            return found[-1]

        return graph

    for kind in kinds:
        monkeypatch.setattr(kind, "graph", watched(kind.graph))
    return found


def all_native(graphs):
    return graphs and None not in graphs


def data(size, batch, length, dtype=float):
    rng = np.random.default_rng(0)
    shapes = ((size + 3, size), (batch, size), (batch,), (batch, length, size))
    return [(rng.normal(size=shape) / 3).astype(dtype) for shape in shapes]


def ours(update, w, x0, gain, drive):
    def step(own, carry, push):
        after = update(carry[0], w) + own[1] * push
        return (after, carry[1] + after @ after, carry[2] + 1), after[0] * carry[0]

    begin = lambda own: (own[0] * w[1, 0], jnp.zeros((), w.dtype), 0)
    finish = lambda own, carry: (carry[1] + own[1] * carry[0] @ w[2], carry[2])
    return Episodes(begin, step, finish, (x0, gain), drive, drive.shape[1])


def plain(update, w, x0, gain, drive):
    def one(x0, gain, drive):
        def step(x, push):
            after = update(x, w) + gain * push
            return after, (after @ after, after[0] * x)

        last, (costs, records) = lax.scan(step, x0 * w[1, 0], drive)
        return costs.sum() + gain * last @ w[2], records

    return jax.vmap(one)(x0, gain, drive)


def losses(update):
    """A loss on all that comes out, and one on the totals: each ours, then in plain JAX."""

    def of_all(totals, records):
        return jnp.sum(totals**2) + jnp.sum(jnp.sin(records))

    def general(*args):
        (totals, _), records = ours(update, *args).run()
        return of_all(totals, records)

    def weights(args):
        return np.linspace(1, 2, len(args[1]), dtype=args[0].dtype)

    return (
        (general, lambda *args: of_all(*plain(update, *args))),
        (
            lambda *args: ours(update, *args).weighted_sum(weights(args))[0],
            lambda *args: weights(args) @ plain(update, *args)[0],
        ),
    )


def assert_close(found, wanted, tolerance=1e-10):
    for a, b in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def gradient(loss):
    return jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))


@pytest.mark.parametrize(("size", "batch"), [(3, 1), (21, 19)])
@pytest.mark.parametrize("name", STEPS)
def test_values_and_gradients_equal_those_of_plain_jax(name, size, batch, x64, graphs):
    args = data(size, batch, 4)
    mine, theirs = losses(STEPS[name])[0]
    assert_close(gradient(mine)(*args), gradient(theirs)(*args))
    assert all_native(graphs)


@pytest.mark.parametrize("target", [None, AVX2])
def test_a_weighted_sum_takes_one_kernel_for_value_and_gradient(target, graphs):
    if target and not machine.host().has("avx2"):
        pytest.skip("This processor has no AVX2")
    args = data(37, 70, 6, np.float32)
    mine, theirs = losses(STEPS["network"])[1]
    with on(target):
        assert_close(gradient(mine)(*args), gradient(theirs)(*args), 1e-4)
    assert len(graphs) == 1
    assert all_native(graphs)
    assert machine.object_code(module(graphs[0], 4, AARCH64).text, AARCH64)[18] == 183  # EM_AARCH64


def test_the_reference_interpreter_agrees_on_a_gradient(x64):
    closed = jax.make_jaxpr(jax.grad(losses(STEPS["network"])[1][0]))(*data(21, 3, 4))
    (kernel,) = (e.params["kernel"] for e in closed.eqns if "kernel" in e.params)
    given = [np.random.default_rng(0).normal(size=a.shape) / 3 for a in kernel.args]
    assert_close(jax.jit(kernel)(*given), reference.run(kernel.graph(), given, 3))


@pytest.mark.parametrize("length", [9, 23])
def test_a_tape_in_blocks_gives_the_same_gradient(length, x64, monkeypatch):
    args = data(21, 5, length)
    mine, theirs = losses(STEPS["network"])[0]
    monkeypatch.setattr(adjoint, "TAPE_BYTES", 1)
    assert_close(gradient(mine)(*args), gradient(theirs)(*args))


def test_a_long_horizon_takes_little_memory_and_no_stack(graphs):
    def total(w):
        step = lambda _, x, __: (jnp.tanh(w * x + 0.5), None)
        episodes = Episodes(
            lambda x: x, step, lambda _, x: x.sum(), jnp.ones((2, 400)), None, 10**5
        )
        return episodes.weighted_sum(np.ones(2))[0]

    rest = 1.0
    for _ in range(200):
        rest = np.tanh(0.5 * rest + 0.5)
    slope = 1 - rest**2
    assert float(jax.jit(jax.grad(total))(0.5)) == pytest.approx(
        800 * slope * rest / (1 - 0.5 * slope), rel=1e-4
    )
    assert module(graphs[0], 2, machine.host()).scratch < 2 * 400 * 4 * 10**5 / 50


def test_forward_mode_higher_derivatives_and_vmap(x64):
    w, *others = data(3, 5, 4)
    for pair in losses(STEPS["network"]):

        def derivatives(loss):
            one = lambda w: loss(w, *others)
            along = jax.jvp(jax.grad(one), (w,), (w,))[1]
            return along, jax.jacfwd(one)(w), jax.vmap(jax.value_and_grad(one))(jnp.stack([w, -w]))

        assert_close(*(jax.jit(derivatives, static_argnums=0)(loss) for loss in pair))


def test_forward_mode_passes_through_a_while_loop(x64):
    update = lambda x, w: lax.while_loop(lambda x: x @ x > 0.01, lambda x: x * w[0] ** 2, x)
    w, *others = data(3, 5, 4)
    assert_close(*(jax.jvp(lambda w, f=f: f(w, *others), (w,), (w,)) for f in losses(update)[1]))


def test_what_the_graph_cannot_hold_runs_through_xla_and_is_named(x64):
    update = lambda x, w: x * jnp.linalg.svd(jnp.outer(x, x) + w[:3], compute_uv=False)
    args = data(3, 5, 4)
    assert_close(*(gradient(loss)(*args) for loss in losses(update)[1]))
    assert "`svd`" in ours(update, *args).obstacle()
    assert ours(STEPS["network"], *args).obstacle() is None


def test_an_exported_program_holds_no_kernel():
    args = data(3, 5, 4, np.float32)
    loss = jax.jit(losses(STEPS["network"])[0][0])
    exported = jax.export.export(loss)(*args)
    assert runtime.HANDLER not in exported.mlir_module()
    assert_close(exported.call(*args), loss(*args), 1e-5)


def test_results_are_the_same_for_any_number_of_threads(monkeypatch):
    args, results, helpers = data(21, 1000, 30, np.float32), [], []
    original = launch.launch
    monkeypatch.setattr(launch, "launch", lambda *a: helpers.append(original(*a)) or helpers[-1])
    for count in (1, 2, 7):
        monkeypatch.setattr(cores, "COUNT", count)
        function = gradient(losses(STEPS["network"])[1][0])
        results += [function(*args) for _ in range(3)]
    assert [int(found.request[3]) for found in helpers] == [0, 1, 6]
    for result in results:
        assert_close(result, results[0], 0)


def test_old_kernels_are_unlinked_and_come_back_when_called():
    args = data(3, 5, 4, np.float32)
    function = gradient(losses(STEPS["network"])[1][0])
    first = jax.block_until_ready(function(*args))
    before = {slot.key for slot in runtime.TABLE.slots} - {0}
    text = "define void @chunk() { ret void } define void @finish() { ret void }"
    for key in range(1, runtime.SLOTS + 1):
        runtime.TABLE.load(key, runtime.source_of(text, machine.host())[1]).result()
    assert before.isdisjoint(slot.key for slot in runtime.TABLE.slots)
    assert_close(function(*args), first, 0)


def test_machine_code_is_kept_on_disk_by_content_and_target_and_heals(tmp_path):
    text = "define i32 @f() { ret i32 1 }"
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        code = machine.object_code(text, AVX2)
        (path,) = tmp_path.iterdir()
        with mock.patch.object(machine, "_machine", side_effect=AssertionError):
            assert machine.object_code(text, AVX2) == code
        path.write_bytes(path.read_bytes()[:-5])
        assert machine.object_code(text, AVX2) == code
        assert machine.object_code(text, AARCH64) != code
        assert machine.object_code(text.replace("1", "2"), AVX2) != code
        assert len(list(tmp_path.iterdir())) == 3
    finally:
        jax.config.update("jax_compilation_cache_dir", None)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_handler_has_the_layout_of_xlas_header(tmp_path):
    """The offsets that LLVM gives the handler's structures, against the C compiler's."""
    places = {
        "XLA_FFI_CallFrame, api": "%Frame 2",
        "XLA_FFI_CallFrame, ctx": "%Frame 3",
        "XLA_FFI_CallFrame, args.args": "%Frame 5 4",
        "XLA_FFI_CallFrame, rets.rets": "%Frame 6 4",
        "XLA_FFI_CallFrame, attrs.attrs": "%Frame 7 5",
        "XLA_FFI_Array, data": "%Array 2",
        "XLA_FFI_Metadata_Extension, metadata": "%Extension 3",
        "XLA_FFI_Metadata, api_version.major_version": "%Metadata 1 2",
        "XLA_FFI_Api, XLA_FFI_Error_Create": "%Api 4 0",
        "XLA_FFI_Api, XLA_FFI_Error_Destroy": "%Api 4 2",
        "XLA_FFI_Api, XLA_FFI_ThreadPool_Schedule": "%Api 4 11",
        "XLA_FFI_ThreadPool_Schedule_Args, data": "%ScheduleArguments 4",
        "XLA_FFI_Error_Create_Args, errc": "%ErrorArguments 3",
    }
    types = [line for line in runtime.handler_text().splitlines() if " = type " in line]
    offsets = (
        f"i64 ptrtoint (ptr getelementptr ({kind}, ptr null, i32 0, i32 "
        f"{', i32 '.join(path)}) to i64)"
        for kind, *path in map(str.split, places.values())
    )
    text = "\n".join([*types, f"@offsets = global [{len(places)} x i64] [{', '.join(offsets)}]"])
    linked = machine.linked(machine.object_code(text, machine.host()), "offsets")
    found = (ctypes.c_int64 * len(places)).from_address(linked["offsets"])
    claims = [f"offsetof({place}) == {n}" for place, n in zip(places, found, strict=True)]
    claims += ["offsetof(XLA_FFI_Buffer, data) == 24", "XLA_FFI_API_MINOR >= 3"]
    source = tmp_path / "layout.cc"
    lines = ['#include "xla/ffi/api/c_api.h"', *(f"static_assert({claim});" for claim in claims)]
    source.write_text("\n".join(lines))
    subprocess.run(["c++", "-fsyntax-only", "-w", "-I", jax.ffi.include_dir(), source], check=True)
