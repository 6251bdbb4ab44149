"""A convolution as the product of its input's windows and its kernel."""

import numpy as np
from jax import lax

from ..builder import Graph, counting
from ..graph import Node, Shape, Unsupported
from .layout import padded

_MOST_TERMS = 2**16
"""The windows are gathered through a table of this many indices at most."""


def convolution(
    graph: Graph,
    x: Node,
    kernel: Node,
    *,
    window_strides: Shape,
    padding: tuple[Shape, ...],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: object,
) -> Node:
    if feature_group_count > 1 or batch_group_count > 1:
        raise Unsupported("the operation `conv_general_dilated` with groups")
    given, taps, result = dimension_numbers
    spacing = [(*ends, step - 1) for ends, step in zip(padding, lhs_dilation, strict=True)]
    places = padded(
        counting(x.shape).transpose(given),
        np.array(x.size),
        padding_config=[(0, 0, 0)] * 2 + spacing,
    )
    weights, axes = counting(kernel.shape).transpose(taps), tuple(range(2, len(x.shape)))
    spans = [(n - 1) * step + 1 for n, step in zip(weights.shape[2:], rhs_dilation, strict=True)]
    steps = (slice(None, None, step) for step in (1, 1, *window_strides, *rhs_dilation))
    windows = np.lib.stride_tricks.sliding_window_view(places, spans, axes)[tuple(steps)]  # pyright: ignore
    if windows.size > _MOST_TERMS:
        raise Unsupported(f"the operation `conv_general_dilated` with {windows.size} terms")
    windows, weights = np.moveaxis(windows, 1, len(x.shape) - 1), weights.reshape(len(weights), -1)
    rows = graph.rearranged([x, graph.zeros((), x.dtype)], windows.reshape(1, -1, weights.shape[1]))
    sums = graph.product(rows, graph.take(kernel, weights.T[None]))
    order = np.moveaxis(counting((*windows.shape[: len(x.shape) - 1], len(weights))), -1, 1)
    return graph.take(sums, order.transpose(np.argsort(result)))
