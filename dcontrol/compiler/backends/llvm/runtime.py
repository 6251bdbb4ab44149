"""The kernels that are loaded into this process, where XLA's foreign function interface finds them.

An executable carries the object code of its kernels, so it is whole in JAX's persistent cache, and
the code goes when it does. Only the latest kernels stay linked. One that has been unlinked is
linked again at its next call, in about a millisecond.
"""

import ctypes
import importlib.resources
import itertools
import sys
import threading

import jax
import llvmlite.binding as llvm

from . import machine

HANDLER = "dcontrol_kernel"
SLOTS = 128

_WORD = ctypes.c_int64


class _Slot(ctypes.Structure):
    _fields_ = (("key", _WORD), ("chunk", _WORD), ("finish", _WORD), ("calls", _WORD))


def handler_text() -> str:
    text = importlib.resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")
    pause = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    return text.replace("SLOTS", str(SLOTS)).replace("YIELD", pause)


class Table:
    def __init__(self) -> None:
        self._lock, self._turns = threading.Lock(), itertools.cycle(range(SLOTS))
        self._linked: dict[int, llvm.ResourceTracker] = {}
        self._slots = (_Slot * 0)()

    def _register(self) -> None:
        code = machine.object_code(handler_text(), machine.host())
        found = self._runtime = machine.linked(code, "slots", "publish", "loader", "handler")
        self._slots = (_Slot * SLOTS).from_address(found["slots"])
        self._publish = ctypes.CFUNCTYPE(_WORD, ctypes.POINTER(_Slot), _WORD)(found["publish"])
        self._loader = ctypes.CFUNCTYPE(_WORD, _WORD, ctypes.c_void_p, _WORD)(self._on_miss)
        address = ctypes.cast(self._loader, ctypes.c_void_p).value
        ctypes.c_void_p.from_address(found["loader"]).value = address
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(found["handler"])
        jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(handler), platform="cpu")

    def _on_miss(self, key: int, start: int, length: int) -> int:
        self.load(key, ctypes.string_at(start, length))
        return 1

    def load(self, key: int, code: bytes) -> None:
        with self._lock:
            if not self._slots:
                self._register()
            if any(slot.key == key for slot in self._slots):
                return
            found, index = machine.linked(code, "chunk", "finish"), self._vacated()
            slot, self._linked[index] = self._slots[index], found
            slot.chunk, slot.finish = found["chunk"], found["finish"]
            self._publish(slot, key)

    def _vacated(self) -> int:
        """The oldest slot in which no call is running, with its code freed."""
        while True:
            slot = self._slots[index := next(self._turns)]
            key = slot.key
            if not self._publish(slot, 0):
                if index in self._linked:
                    self._linked.pop(index).close()
                return index
            self._publish(slot, key)


TABLE = Table()
