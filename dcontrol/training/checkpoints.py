"""Checkpoints: the policy and optimiser state after each epoch.

Each is filed under a hash of the numbers and the code that went into its epoch. A run that is
started again walks the same search with the same random numbers, and finds those epochs already
done. A run of another task or seed finds none, so it can never resume from the wrong state.
"""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import InputError
from ..io.atomic import write_atomically
from ..model.policy_snapshot import code_digests
from ..runtime import devices
from ..runtime.arrays import to_numpy

T = TypeVar("T")


def _digest(arrays: Sequence[np.ndarray | bytes]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:24]


class Checkpoints:
    def __init__(self, run_folder: Path | None) -> None:
        self._folder = None if run_folder is None else run_folder / "checkpoints"

    def through(self, function: Callable[..., T], like: T, *args: object) -> T:
        """`function(*args)` as NumPy arrays in the structure of `like`, from disk if it can."""
        if self._folder is None:
            return to_numpy(function(*args))
        inputs = [leaf for leaf in jax.tree.leaves(args) if hasattr(leaf, "dtype")]
        path = self._folder / f"{_digest([*inputs, *code_digests(args)])}.epoch"
        found = self._read(path)
        if devices.all_agree(found is not None) and found is not None:
            return jax.tree.structure(like).unflatten(found)
        result = to_numpy(function(*args))
        leaves = [np.array(leaf, order="C") for leaf in jax.tree.leaves(result)]
        digest = _digest(leaves)
        named = {f"{digest}.{i:05}": leaf for i, leaf in enumerate(leaves)}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, safetensors.numpy.save(named))
        except OSError as error:
            raise InputError(f"Cannot write a checkpoint to {path}: {error.strerror}.") from error
        return result

    def _read(self, path: Path) -> list[np.ndarray] | None:
        """None if the file is missing or damaged: that epoch is then simply done again."""
        try:
            named = safetensors.numpy.load(path.read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None
        leaves = [named[name] for name in sorted(named)]
        return leaves if f"{_digest(leaves)}.00000" in named else None

    def clear(self) -> None:
        if self._folder is not None:
            for path in self._folder.glob("*.epoch"):
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # The user may keep other files there.
                self._folder.rmdir()
