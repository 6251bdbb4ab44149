"""The kernels of a batch of episodes: its values, and their derivatives in both directions."""

from collections.abc import Sequence

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from .. import control
from ..builder import Graph
from ..graph import Batched, Body, Node, Unsupported
from ..kernel import Axes, Kernel, Tangent, inputs_of, is_float, moving_part, plain_jvp, replaced
from ..lowering.lower import Lowering
from .adjoint import Adjoint
from .stages import Stages

_FEW = 64
"""Under `vmap`, fewer episodes than this get their own copies of what is mapped."""


class Forward(Kernel):
    """The results of all episodes. The arguments that are `own` have a row for each."""

    def __init__(
        self, stages: Stages, args: Sequence[ShapedArray], own: Sequence[bool], batch: int
    ) -> None:
        self.stages, self.own = stages, tuple(own)
        records = stages.step.jaxpr.out_avals[stages.carried :]
        shapes = [(a.shape, a.dtype) for a in stages.finish.jaxpr.out_avals]
        shapes += [((stages.length, *a.shape), a.dtype) for a in records]
        super().__init__(
            args, [ShapedArray((batch, *shape), dtype) for shape, dtype in shapes], batch
        )

    def plain(self, *args: Array) -> Sequence[Array]:
        axes = tuple(0 if own else None for own in self.own)
        return jax.vmap(self.stages, axes, axis_size=self.batch)(*args)

    def graph(self) -> Batched:
        stages, graph = self.stages, Graph()
        inputs, call = inputs_of(graph, self.args, self.own), Lowering(graph).call
        fixed, xs = inputs[: stages.fixed], inputs[stages.fixed :]

        def step(index: Node, carry: list[Node]) -> tuple[list[Node], list[Node]]:
            rows = (graph.row(array, index) for array in xs)
            results = call(stages.step.jaxpr, [*stages.step.given(fixed), *carry, *rows])
            return results[: stages.carried], results[stages.carried :]

        first = call(stages.begin.jaxpr, stages.begin.given(fixed))
        last, records = control.scan(graph, step, first, stages.length)
        outcomes = call(stages.finish.jaxpr, [*stages.finish.given(fixed), *last])
        return Batched(Body(tuple(inputs), (*outcomes, *records)), self.own)

    def jvp(self, args: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Sequence, Sequence]:
        moving, values = moving_part(tangents)
        changes = iter(_Tangent(self, moving)(*args, *values))
        zero = ad.Zero
        return self(*args), [
            next(changes) if is_float(a) else zero(a.to_tangent_aval()) for a in self.results
        ]

    def vmapped(self, args: Sequence[Array], axes: Axes) -> Sequence[Array]:
        rows = list(zip(args, axes, self.own, strict=True))
        if self.batch >= _FEW and any(axis is not None and not own for _, axis, own in rows):
            return super().vmapped(args, axes)

        def wider(own: Sequence[bool], batch: int) -> Forward:
            pairs = zip(self.args, self.own, own, strict=True)
            avals = [ShapedArray((batch,) * new + a.shape[old:], a.dtype) for a, old, new in pairs]
            return Forward(self.stages, avals, own, batch)

        return self.merged(args, axes, self.own, wider)


class _Tangent(Kernel):
    """(*arguments, *tangents of the `moving`) -> the tangents of the results that are floats.

    Reverse mode never computes this. It transposes it.
    """

    def __init__(self, forward: Forward, moving: Sequence[int]) -> None:
        self._forward, self._moving = forward, moving
        self._floats = [i for i, aval in enumerate(forward.results) if is_float(aval)]
        args = (*forward.args, *(forward.args[i] for i in moving))
        super().__init__(args, [forward.results[i] for i in self._floats], forward.batch)

    def plain(self, *args: Array) -> Sequence[Array]:
        count = len(self._forward.args)
        changes = plain_jvp(self._forward, args[:count], self._moving, args[count:])[1]
        return [changes[i] for i in self._floats]

    def graph(self) -> Batched:
        raise Unsupported("a derivative in forward mode")

    def vmapped(self, args: Sequence[Array], axes: Axes) -> Sequence[Array]:
        if any(axis is not None for axis in axes[: len(self._forward.args)]):
            return super().vmapped(args, axes)
        return jax.vmap(self.as_traced, tuple(axes))(*args)  # A Jacobian, in one pass.

    def transposed(
        self, cotangents: Sequence[Tangent], args: Sequence[Array]
    ) -> Sequence[Array | None]:
        count, (places, seeds) = len(self._forward.args), moving_part(cotangents)
        if not seeds:
            return [None] * len(args)
        kernel = Backward(self._forward, self._moving, [self._floats[k] for k in places])
        gradients = kernel.split(kernel(*args[:count], *seeds))[1]
        pairs = zip(gradients, args[count:], strict=True)
        return [None] * count + [g if ad.is_undefined_primal(arg) else None for g, arg in pairs]


class Backward(Kernel):
    """(*arguments, *cotangents of the `seeded` results) -> outcomes and gradients: see `split`."""

    def __init__(self, forward: Forward, moving: Sequence[int], seeded: Sequence[int]) -> None:
        self._forward, self._moving, self._seeded = forward, moving, seeded
        self._order = sorted(moving, key=lambda i: not forward.own[i])
        self._outcomes = len(forward.stages.finish.jaxpr.out_avals)
        gradients = (ShapedArray(forward.args[i].shape, forward.args[i].dtype) for i in self._order)
        args = (*forward.args, *(forward.results[i] for i in seeded))
        super().__init__(args, (*forward.results[: self._outcomes], *gradients), forward.batch)

    def exists(self) -> bool:
        """Whether JAX has a reverse mode for the episodes. For a `while` loop it has none."""
        try:
            self.graph_or_obstacle()
        except (ValueError, NotImplementedError):
            return False
        return True

    def split(self, results: Sequence[Array]) -> tuple[Sequence[Array], list[Array]]:
        """The outcomes, and the gradients of the `moving` arguments."""
        gradients = dict(zip(self._order, results[self._outcomes :], strict=True))
        return results[: self._outcomes], [gradients[i] for i in self._moving]

    def plain(self, *args: Array) -> Sequence[Array]:
        count = len(self._forward.args)

        def function(*values: Array) -> tuple[list[Array], Sequence[Array]]:
            results = self._forward.plain(*replaced(args[:count], self._order, values))
            return [results[i] for i in self._seeded], results[: self._outcomes]

        _, pull, outcomes = jax.vjp(function, *(args[i] for i in self._order), has_aux=True)
        return [*outcomes, *pull(list(args[count:]))]

    def graph(self) -> Batched:
        graph, own = Graph(), self._forward.own
        inputs = inputs_of(graph, self.args, own + (True,) * len(self._seeded))
        return Adjoint(
            self._forward.stages, inputs, own, self._moving, self._seeded, graph
        ).batched()
