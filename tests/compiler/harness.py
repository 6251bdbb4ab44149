"""Run a graph through the LLVM back end and through the reference interpreter."""

import contextlib
from unittest import mock

import jax
import numpy as np

from dcontrol.compiler.backends import reference
from dcontrol.compiler.backends.llvm import machine
from dcontrol.compiler.builder import Graph
from dcontrol.compiler.graph import Batched, Body
from dcontrol.compiler.kernel import Kernel
from dcontrol.compiler.lowering.lower import Lowering

AVX2 = machine.Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma")
AARCH64 = machine.Target("aarch64-unknown-linux-gnu", "generic", "+neon")


class _Given(Kernel):
    def __init__(self, batched, batch):
        shapes = [((batch, *node.shape), node.dtype) for node in batched.episode.outputs]
        shapes += [(node.shape, node.dtype) for node in batched.summary.outputs]
        super().__init__([], [jax.core.ShapedArray(*shape) for shape in shapes], batch)
        self._batched = batched

    def plain(self, *args):
        raise AssertionError("This graph must run natively.")

    def graph(self):
        return self._batched


def on(target):
    """A context in which kernels are compiled for `target`, or for this processor if it is None."""
    return (
        mock.patch.object(machine, "host", lambda: target) if target else contextlib.nullcontext()
    )


def natively(batched, args, batch):
    with jax.enable_x64(True):
        return [np.asarray(a) for a in jax.jit(_Given(batched, batch))(*args)]


def by_reference(batched, args, batch):
    return reference.run(batched, args, batch)


def lowered(function, args, own):
    """The graph of a JAX function. The arguments that are `own` have a row for each episode."""
    graph = Graph()
    inputs = [graph.input(np.shape(a)[mine:], a.dtype) for a, mine in zip(args, own, strict=True)]
    outputs = Lowering(graph).traced(function, inputs)
    return Batched(Body(tuple(inputs), tuple(outputs)), tuple(own))
