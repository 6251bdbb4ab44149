"""Check jaxtyping's shapes and dtypes whenever a test calls the library.

jaxtyping's own import hook wraps every function, which slows tracing, and rejects the wrong types
that tests pass to see the library's errors. This one wraps only what has a shape to check.
"""

import ast
import contextlib
import dataclasses
import functools
import importlib.machinery
import inspect
import re
import sys
import typing

import jax
import jaxtyping
import numpy as np

_SHAPED = re.compile(r"\b(Float|Complex|Inexact|Bool|Int|UInt|Num|Shaped)\[")


def _kinds(annotation):
    """The jaxtyping annotations that this is, or is a union of."""
    if isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray):
        return (annotation,)
    is_union = "Union" in str(typing.get_origin(annotation))
    return sum(map(_kinds, typing.get_args(annotation)), ()) if is_union else ()


def _check(where, value, annotation):
    if typing.get_origin(annotation) is tuple and isinstance(value, tuple):
        for part, kind in zip(value, typing.get_args(annotation), strict=False):
            _check(where, part, kind)
    kinds = _kinds(annotation)
    if kinds and isinstance(value, jax.Array | np.ndarray):
        with contextlib.suppress(jaxtyping.AnnotationError):  # "n+m", where nothing has set m.
            assert isinstance(value, kinds), f"{where} is {value.dtype}{value.shape}: {annotation}"


def checked(function):
    """`function`, in which the axes of the arguments and the result must agree by name."""
    signature, hints = inspect.signature(function), function.__annotations__

    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        with jaxtyping.jaxtyped("context"):
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                _check(f"`{name}` of {function.__qualname__}", value, hints.get(name))
            result = function(*args, **kwargs)
            _check(f"The result of {function.__qualname__}", result, hints.get("return"))
            return result

    return wrapped


def checked_fields(cls):
    """The same for the fields of a dataclass or module, when one is made."""
    if dataclasses.is_dataclass(cls):
        initialise = cls.__init__

        @functools.wraps(initialise)
        def wrapped(self, *args, **kwargs):
            initialise(self, *args, **kwargs)
            with jaxtyping.jaxtyped("context"):
                for field in dataclasses.fields(cls):
                    _check(f"{cls.__name__}.{field.name}", getattr(self, field.name), field.type)

        cls.__init__ = wrapped
    return cls


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname):
        tree = ast.parse(self.get_source(fullname), self.path)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                hints = [node.args, *filter(None, [node.returns])]
                name, place = "checked", len(node.decorator_list)
            elif isinstance(node, ast.ClassDef):
                hints = [line for line in node.body if isinstance(line, ast.AnnAssign)]
                name, place = "checked_fields", 0
            else:
                continue
            if any(_SHAPED.search(ast.unparse(hint)) for hint in hints):
                call = ast.parse(f"__import__({__name__!r}, fromlist=['']).{name}", mode="eval")
                node.decorator_list.insert(place, call.body)
        return compile(ast.fix_missing_locations(tree), self.path, "exec")


class _Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, fullname, path=None, target=None):
        spec = fullname.startswith("dcontrol.") and super().find_spec(fullname, path, target)
        if not spec:
            return None
        spec.loader = _Loader(fullname, spec.origin)
        return spec


def install():
    """Call this before the library is imported."""
    sys.meta_path.insert(0, _Finder)
