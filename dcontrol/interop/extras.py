"""The libraries that are optional extras."""

import importlib
from types import ModuleType

from ..errors import InputError

_TITLES = {"gymnasium": "Gymnasium", "control": "python-control"}


def require(name: str, needed_by: str) -> ModuleType:
    """The module, or an error that says how to get it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"`{needed_by}` needs {_TITLES[name]}: install the extra `{name}`."
        ) from error
