"""The JAX primitive that stands for a kernel. On a CPU it becomes a call of machine code.

On another device, under `jax.export`, and where the graph cannot hold the computation, it becomes
the same computation in plain JAX. So do the derivatives that a kernel has no native form of.
"""

import abc
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from .builder import Graph
from .graph import Batched, Node, Unsupported
from .lowering.lower import layout_of

Tangent = Array | ad.Zero
Axes = Sequence[int | None]

kernel_p = Primitive("dcontrol_kernel")
kernel_p.multiple_results = True


class Kernel(abc.ABC):
    """A function of arrays that has a graph. Its graph runs on `batch` episodes."""

    def __init__(
        self, args: Sequence[ShapedArray], results: Sequence[ShapedArray], batch: int
    ) -> None:
        self.args, self.results, self.batch = tuple(args), tuple(results), batch
        self.built: Batched | str | None = None
        self._wide = jax.config.read("jax_enable_x64")

    @abc.abstractmethod
    def plain(self, *args: Array) -> Sequence[Array]:
        """The function in plain JAX."""

    @abc.abstractmethod
    def graph(self) -> Batched:
        """Raises `Unsupported` if there is none."""

    def __call__(self, *args: Array) -> list[Array]:
        return kernel_p.bind(*args, kernel=self)

    def __repr__(self) -> str:
        return type(self).__name__

    def as_traced(self, *args: Array) -> Sequence[Array]:
        """`plain`, in the precision that JAX had when the kernel was made."""
        with jax.enable_x64(self._wide):
            return self.plain(*args)

    @functools.cached_property
    def jaxpr(self) -> ClosedJaxpr:
        """For a kernel that becomes part of another."""
        with jax.enable_x64(self._wide):
            return jax.make_jaxpr(self.plain)(*self.args)

    def graph_or_obstacle(self) -> Batched | str:
        """The graph, or the name of what it cannot hold."""
        if self.built is None:
            try:
                with jax.enable_x64(self._wide):
                    self.built = self.graph()
            except Unsupported as error:
                self.built = str(error)
        return self.built

    def jvp(self, args: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Sequence, Sequence]:
        return plain_jvp(self, args, *moving_part(tangents))

    def transposed(
        self, cotangents: Sequence[Tangent], args: Sequence[Array]
    ) -> Sequence[Array | None]:
        raise NotImplementedError(f"{self} is not linear.")

    def vmapped(self, args: Sequence[Array], axes: Axes) -> Sequence[Array]:
        """The results with the mapped axis first. By default, one call after another."""

        def one(rows: list[Array]) -> list[Array]:
            given = iter(rows)
            return self(
                *(a if axis is None else next(given) for a, axis in zip(args, axes, strict=True))
            )

        pairs = zip(args, axes, strict=True)
        return lax.map(one, [jnp.moveaxis(a, axis, 0) for a, axis in pairs if axis is not None])

    def merged(
        self,
        args: Sequence[Array],
        axes: Axes,
        own: Sequence[bool],
        wider: Callable[[Sequence[bool], int], "Kernel"],
    ) -> Sequence[Array]:
        """`vmapped` as one call of `wider(own, batch)`, with the mapped axis among the episodes."""
        rows = list(zip(args, axes, own, strict=True))
        size = next(a.shape[axis] for a, axis, _ in rows if axis is not None)

        def merged(a: Array, axis: int | None, own: bool) -> Array:
            if axis is None and not own:
                return a
            a = jnp.expand_dims(a, 0) if axis is None else jnp.moveaxis(a, axis, 0)
            a = a if own else a[:, None]
            a = jnp.broadcast_to(a, (size, self.batch, *a.shape[2:]))
            return a.reshape(size * self.batch, *a.shape[2:])

        kernel = wider([own or axis is not None for _, axis, own in rows], size * self.batch)
        results = (kernel if size else kernel.plain)(*(merged(*row) for row in rows))
        return [a.reshape(size, self.batch, *a.shape[1:]) for a in results]


def inputs_of(graph: Graph, avals: Sequence[ShapedArray], own: Sequence[bool]) -> list[Node]:
    """The inputs of one episode."""
    layouts = zip(map(layout_of, avals), own, strict=True)
    return [graph.input(shape[mine:], dtype) for (shape, dtype), mine in layouts]


def is_float(aval: ShapedArray | Array) -> bool:
    return bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def moving_part(tangents: Sequence[Tangent]) -> tuple[list[int], list[Array]]:
    """Which tangents are not known to be zero, and those."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    moving = {i: t for i, t in moving.items() if t.dtype != jax.dtypes.float0}
    return list(moving), list(moving.values())


def replaced(args: Sequence[Array], places: Sequence[int], values: Sequence[Array]) -> list[Array]:
    new = dict(zip(places, values, strict=True))
    return [new.get(i, arg) for i, arg in enumerate(args)]


def plain_jvp(
    kernel: Kernel, args: Sequence[Array], moving: Sequence[int], tangents: Sequence[Array]
) -> tuple[Sequence, Sequence]:
    def function(*values: Array) -> list[Array]:
        return list(kernel.as_traced(*replaced(args, moving, values)))

    results, changes = jax.jvp(function, [args[i] for i in moving], list(tangents))
    pairs = zip(kernel.results, changes, strict=True)
    return results, [change if is_float(a) else ad.Zero(a.to_tangent_aval()) for a, change in pairs]


def _through_xla(context: mlir.LoweringRuleContext, *args: mlir.Value, kernel: Kernel) -> Sequence:
    return mlir.lower_fun(kernel.as_traced, multiple_results=True)(context, *args)


def _on_a_cpu(context: mlir.LoweringRuleContext, *args: mlir.Value, kernel: Kernel) -> Sequence:
    if context.module_context.lowering_parameters.for_export:
        return _through_xla(context, *args, kernel=kernel)
    batched, kernel.built = kernel.graph_or_obstacle(), None  # JAX's caches would keep it.
    if isinstance(batched, str):
        return _through_xla(context, *args, kernel=kernel)
    from .backends.llvm.launch import launch  # LLVM is loaded only if it is needed.
    from .backends.llvm.runtime import HANDLER

    return jax.ffi.ffi_lowering(HANDLER)(context, *args, **launch(batched, kernel.batch)._asdict())


def _vmapped(
    _: object, args: Sequence[Array], axes: Axes, *, kernel: Kernel
) -> tuple[Sequence, Axes]:
    if all(axis is None for axis in axes):
        return kernel(*args), [None] * len(kernel.results)
    return kernel.vmapped(args, axes), [0] * len(kernel.results)


kernel_p.def_impl(lambda *args, kernel: jax.jit(kernel)(*args))
kernel_p.def_abstract_eval(lambda *_, kernel: kernel.results)
mlir.register_lowering(kernel_p, _through_xla)
mlir.register_lowering(kernel_p, _on_a_cpu, platform="cpu")
ad.primitive_jvps[kernel_p] = lambda args, tangents, *, kernel: kernel.jvp(args, tangents)
ad.primitive_transposes[kernel_p] = lambda cts, *args, kernel: kernel.transposed(cts, args)
batching.fancy_primitive_batchers[kernel_p] = _vmapped
