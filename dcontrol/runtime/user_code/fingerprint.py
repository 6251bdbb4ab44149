"""Tell jaxprs apart: two with equal fingerprints compute the same function.

Everything in a jaxpr goes in: each operation, how it is wired, its parameters, its types and its
constants. A parameter that cannot be written down, such as a callback, is kept and compared as an
object. So an unknown kind of parameter can cost a compilation, but never a wrong match.
"""

import enum
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from ..trees import ByValue

_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"})
"""The Python side of custom derivative rules. It is new at each trace, and the jaxpr of the
derivative stands for it."""

UNPREDICTABLE = frozenset(
    {"while", "pure_callback", "io_callback", "debug_callback", "debug_print"}
)
"""On arguments that the user never meant, these operations may not end, or may raise or print."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.dtype, np.generic)


@functools.lru_cache(maxsize=4096)
def _type(aval: Hashable) -> str:
    return str(aval)


class Fingerprint:
    """Collects jaxprs.

    Attributes:
        operations: the names of their primitives, and "truncate" for a cast to no float.
        constants: the arrays that are written into them.
        objects: what could not be written down. `digest` has only its type.
    """

    def __init__(self, *jaxprs: ClosedJaxpr) -> None:
        self.operations: set[str] = set()
        self.constants: list[np.ndarray] = []
        self.objects: list[ByValue] = []
        self._hash = hashlib.sha256()
        self.add(jaxprs)

    @property
    def digest(self) -> bytes:
        """The same in every process that has this version of JAX."""
        return self._hash.digest()

    @property
    def key(self) -> Hashable:
        return self.digest, tuple(self.objects)

    def _write(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode())

    def add(self, value: object) -> None:
        if isinstance(value, _PLAIN):
            self._write(repr(value))
        elif isinstance(value, ClosedJaxpr):
            self.add(value.consts)
            self._add_jaxpr(value.jaxpr)
        elif isinstance(value, Jaxpr):
            self._add_jaxpr(value)
        elif isinstance(value, tuple | list):
            self._write(f"{type(value).__name__} of {len(value)}")
            for item in value:
                self.add(item)
        elif isinstance(value, Mapping):
            self.add(list(value.items()))
        elif isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
            self._add_array(value)
        else:
            self._write(type(value).__name__)
            self.objects.append(ByValue(value))

    def _add_array(self, value: jax.Array | np.ndarray | float) -> None:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        self._write(f"{array.dtype}{array.shape}")
        self._hash.update(array.tobytes())
        self.constants.append(array)

    def _add_jaxpr(self, jaxpr: Jaxpr) -> None:
        places: dict[Var, int] = {}
        numbers = itertools.count()

        def define(variables: list[Var]) -> None:
            self._write(",".join(_type(variable.aval) for variable in variables))
            places.update(zip(variables, numbers, strict=False))

        def use(atoms: list[Var | Literal]) -> None:
            self._write(
                ",".join(str(a.aval if isinstance(a, Literal) else places[a]) for a in atoms)
            )
            for atom in atoms:
                if isinstance(atom, Literal):
                    self._add_array(atom.val)

        define([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            self.operations.add(name)
            if name == "convert_element_type" and equation.params["new_dtype"].kind != "f":
                self.operations.add("truncate")
            self._write(name)
            self.objects.append(ByValue(equation.primitive))
            ignored = _RULES if name in ("custom_jvp_call", "custom_vjp_call") else ()
            self.add({k: v for k, v in sorted(equation.params.items()) if k not in ignored})
            use(equation.invars)
            define(equation.outvars)
        use(jaxpr.outvars)


def operations(function: Callable[..., object], *args: object) -> set[str]:
    """The names of the primitives in a function, at every depth."""
    return Fingerprint(jax.make_jaxpr(lambda: function(*args))()).operations
