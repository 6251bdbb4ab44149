"""The kernels that are loaded into this process, where XLA's foreign function interface finds them.

An executable carries the source of its kernels, so it is whole in JAX's persistent cache. LLVM
compiles them on a thread of its own, while JAX goes on to the rest of the program, and the first
call waits for it. Only the latest kernels stay linked; an older one comes back at its next call.
"""

import _thread
import ctypes
import functools
import itertools
import sys
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import llvmlite.binding as llvm

from . import machine
from .machine import Target

HANDLER = "dcontrol_kernel"
SLOTS = 128

_WORD = ctypes.c_int64


class _Slot(ctypes.Structure):
    _fields_ = (("key", _WORD), ("chunk", _WORD), ("finish", _WORD), ("calls", _WORD))


def handler_text() -> str:
    text = Path(__file__).with_name("runtime.ll").read_text("utf-8")
    pause = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return text.replace("SLOTS", str(SLOTS)).replace("YIELD", pause)


def source_of(text: str, target: Target) -> tuple[int, bytes]:
    """A module's key, which is not 0, and what an executable carries of it."""
    key = int.from_bytes(machine.digest(text, target)[:8], signed=True) or 1
    return key, zlib.compress("\n".join([*target, text]).encode(), 1)


@functools.lru_cache(maxsize=2 * SLOTS)
def _object_code(source: bytes) -> bytes:
    *target, text = zlib.decompress(source).decode().split("\n", len(Target._fields))
    return machine.object_code(text, Target(*target))


class Table:
    """One thread does all its work, in the order in which it was asked for."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="dcontrol-llvm")
        self._turns, self._linked = itertools.cycle(range(SLOTS)), dict[int, llvm.ResourceTracker]()
        code = machine.object_code(handler_text(), machine.host())
        found = self._runtime = machine.linked(code, "slots", "publish", "loader", "handler")
        self.slots = (_Slot * SLOTS).from_address(found["slots"])
        self._publish = ctypes.CFUNCTYPE(_WORD, ctypes.POINTER(_Slot), _WORD)(found["publish"])
        self._loader = ctypes.CFUNCTYPE(_WORD, _WORD, ctypes.c_void_p, _WORD)(self._on_miss)
        address = ctypes.cast(self._loader, ctypes.c_void_p).value
        ctypes.c_void_p.from_address(found["loader"]).value = address
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(found["handler"])
        jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(handler), platform="cpu")

    def load(self, key: int, source: bytes) -> Future[None]:
        return self._worker.submit(self._load, key, source)

    def _on_miss(self, key: int, start: int, length: int) -> int:
        """Called from machine code, through which no exception can pass."""
        loading = self.load(key, ctypes.string_at(start, length))
        try:
            loading.result()
        except KeyboardInterrupt:
            loading.result()
            threading.Timer(0.05, _thread.interrupt_main).start()
        return 1

    def _load(self, key: int, source: bytes) -> None:
        if any(slot.key == key for slot in self.slots):
            return
        found, index = machine.linked(_object_code(source), "chunk", "finish"), self._vacated()
        slot, self._linked[index] = self.slots[index], found
        slot.chunk, slot.finish = found["chunk"], found["finish"]
        self._publish(slot, key)

    def _vacated(self) -> int:
        """The oldest slot in which no call is running, with its code freed."""
        while True:
            slot = self.slots[index := next(self._turns)]
            key = slot.key
            if not self._publish(slot, 0):
                if index in self._linked:
                    self._linked.pop(index).close()
                return index
            self._publish(slot, key)


TABLE = Table()
