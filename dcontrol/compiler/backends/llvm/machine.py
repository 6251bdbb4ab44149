"""LLVM itself: the processor to compile for, object code, and its cache on disk."""

import contextlib
import functools
import hashlib
import itertools
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import llvmlite
import llvmlite.binding as llvm

_NAMES = itertools.count()


class Target(NamedTuple):
    """A processor, in LLVM's words. `features` is a list such as "+avx2,+fma"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def registers(self) -> int:
        """How many vector registers it has."""
        return 16 if self.triple.startswith("x86") and not self.has("avx512f") else 32

    @property
    def fuses(self) -> bool:
        """Whether it has a fused multiply-add."""
        return self.has("fma") or not self.triple.startswith("x86")


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialise()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=1, reloc="pic", codemodel="small", jit=True
    )


def digest(text: str, target: Target) -> bytes:
    """What tells this machine code from any other."""
    return hashlib.sha256(repr((text, target, llvmlite.__version__)).encode()).digest()


def object_code(text: str, target: Target) -> bytes:
    """No optimisation pass runs: the text is already what those would make of it.

    Where JAX keeps compiled code in a local folder, this is kept beside it.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    keeps = folder and jax.config.values["jax_enable_compilation_cache"] and "://" not in folder
    path = Path(folder, f"kernel-{digest(text, target).hex()}-cache") if keeps else None
    if path is not None:
        with contextlib.suppress(OSError, zlib.error):  # None yet, or its checksum fails.
            return zlib.decompress(path.read_bytes())
    start = time.time()
    with (
        llvm.create_context() as context,
        _machine(target) as machine,
        llvm.parse_assembly(text, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        code = machine.emit_object(module)
    jax.monitoring.record_event_time_span("/dcontrol/llvm_compile_duration", start, time.time())
    if path is not None:
        with contextlib.suppress(OSError):
            path.write_bytes(zlib.compress(code, 1))
    return code


@functools.cache
def _linker() -> llvm.LLJIT:
    """JITLink keeps an object's code and constants close, as the small code model needs."""
    return llvm.create_lljit_compiler(_machine(host()), use_jit_link=True)


def linked(code: bytes, *symbols: str) -> llvm.ResourceTracker:
    """The addresses of some symbols of object code. It stays in the process until this closes."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_linker(), f"kernel{next(_NAMES)}")
