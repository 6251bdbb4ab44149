"""Call a graph's machine code from Python. Going through XLA would add a third to a short solve."""

import ctypes
import weakref

import numpy as np

from ...graph import Batched
from . import machine
from .module import module

_CHUNK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


class _Workspace:
    """The memory of one call, and the arguments of `chunk` that point into it."""

    def __init__(self, given: int, found: int, scratch: int) -> None:
        self.given, self.found = np.empty(given), np.empty(found)
        self._scratch, self._words = np.empty(scratch + 64, np.uint8), np.zeros((2, 5), np.int64)
        # A list of one buffer, and then that buffer, whose fourth word points to the data.
        lists = [row.ctypes.data for row in self._words]
        self._words[:, 0] = [address + 8 for address in lists]
        self._words[:, 4] = self.given.ctypes.data, self.found.ctypes.data
        aligned = (self._scratch.ctypes.data + 63) // 64 * 64
        self.arguments = (*lists, aligned, aligned, 0, 1)


class VectorFunction:
    """A graph from one float64 vector to another. Its code is freed with it."""

    def __init__(self, batched: Batched) -> None:
        (given,), (found,) = batched.episode.inputs, batched.episode.outputs
        text, scratch, _ = module(batched, 1, machine.host())
        linked = machine.linked(machine.object_code(text, machine.host()), "chunk")
        weakref.finalize(self, linked.close).atexit = False
        self._chunk, self._sizes = _CHUNK(linked["chunk"]), (given.size, found.size, scratch)
        self._idle: list[_Workspace] = []

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        try:
            space = self._idle.pop()
        except IndexError:  # The first call, or another thread is in one.
            space = _Workspace(*self._sizes)
        space.given[:] = vector
        self._chunk(*space.arguments)
        found = space.found.copy()
        self._idle.append(space)
        return found
