"""Run the environments of a forked `AsyncVectorEnv` in fresh interpreters.

A forked worker cannot use JAX (see `forking`), not even to build its task. So the whole function
that makes the environment is sent to a new Python process, and the worker passes its calls on.
Importing this module needs Gymnasium.
"""

import contextlib
import inspect
import multiprocessing
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, SupportsFloat

import cloudpickle
import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv

from ...errors import Error, InputError
from ...runtime import forking

_SERVER = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"
_DESCRIPTION = ("observation_space", "action_space", "metadata", "render_mode")


def prepare_workers() -> None:
    """If an `AsyncVectorEnv` is being built above this call, make its workers safe to fork.

    Before it starts them it makes one environment and closes it, to read the spaces. Gymnasium
    gives an environment no other sign of how it will be run, hence the look at the call stack.
    """
    frame, code = inspect.currentframe(), inspect.unwrap(AsyncVectorEnv.__init__).__code__
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    if frame is not None:
        vector = frame.f_locals["self"]
        vector.env_fns = [f if isinstance(f, _Factory) else _Factory(f) for f in vector.env_fns]


class _Factory:
    """A function that makes an environment, pickled while JAX still works."""

    def __init__(self, make: Callable[[], gymnasium.Env]) -> None:
        try:
            self.pickled = cloudpickle.dumps(make)
        except Exception as error:
            raise InputError(
                "The function that makes the environment must be sent to another process, but "
                f"cannot be pickled: {error}. Create that object inside the function."
            ) from error

    def __call__(self) -> gymnasium.Env:
        if forking.lost_threads():
            return RemoteEnvironment(self)
        return cloudpickle.loads(self.pickled)()


class RemoteEnvironment(gymnasium.Env):
    """Stands for an environment that lives in a process of its own, which ends with this one."""

    def __init__(self, make: _Factory) -> None:
        self._line, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-c", _SERVER, str(theirs.fileno()), *map(str, sys.path)]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        vars(self).update(self._ask(make, dict(jax.config.values), _registered()))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        return self._call("reset", seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        return self._call("step", action)

    def get_wrapper_attr(self, name: str) -> object:
        """The value of an attribute, or a function that calls the method where it lives."""
        is_method, value = self._ask(name)
        return partial(self._call, name) if is_method else value

    def set_wrapper_attr(self, name: str, value: object, **options: bool) -> bool:
        return self._call("set_wrapper_attr", name, value, **options)

    def close(self) -> None:
        self._line.close()
        self._process.wait()

    def _call(self, name: str, /, *args: object, **named: object) -> Any:
        return self._ask(name, (args, named))

    def _ask(self, *request: object) -> Any:
        try:
            self._line.send_bytes(cloudpickle.dumps(request))
            answer, failure = self._line.recv()
        except (EOFError, OSError):
            raise Error(
                f"The environment's process ended, with status {self._process.wait()}."
            ) from None
        if failure is not None:
            raise answer from Error(f"In the environment's process:\n{failure}")
        return answer


def _registered() -> dict[str, bytes]:
    """What `gymnasium.make` knows here, as a fork would have inherited it."""
    specs = {}
    for name, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):  # `make` names a missing one, if it is ever wanted.
            specs[name] = cloudpickle.dumps(spec)
    return specs


def _made(make: _Factory, settings: dict[str, object], specs: dict[str, bytes]) -> gymnasium.Env:
    for name, value in settings.items():
        if jax.config.values.get(name, value) != value:
            jax.config.update(name, value)
    for name in specs.keys() - gymnasium.registry.keys():
        with contextlib.suppress(Exception):
            gymnasium.registry[name] = cloudpickle.loads(specs[name])
    return make()


def _answer(env: gymnasium.Env, name: str, call: tuple[tuple, dict] | None = None) -> object:
    """A method's result for `call`, its (args, keywords). Without one, (is a method, value)."""
    found = env.get_wrapper_attr(name)
    if call:
        return found(*call[0], **call[1])
    return (True, None) if callable(found) else (False, found)


def serve() -> None:
    """Make the environment on the first request, and answer until `RemoteEnvironment` hangs up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the worker to handle.
    line, env = Connection(int(sys.argv[1])), None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = line.recv_bytes()
            try:
                if env is None:
                    env = _made(*cloudpickle.loads(request))
                    answer = {name: getattr(env, name) for name in _DESCRIPTION}
                else:
                    answer = _answer(env, *cloudpickle.loads(request))
                reply = cloudpickle.dumps((_on_host(answer), None))
            except Exception as error:
                reply = cloudpickle.dumps((error, traceback.format_exc()))
            line.send_bytes(reply)
    if env is not None:
        env.close()


def _on_host(answer: object) -> object:
    """With NumPy's arrays for JAX's, as a wrapper may return: the worker cannot hold those."""
    if isinstance(answer, jax.Array):
        return np.asarray(answer)
    if type(answer) is tuple:
        return tuple(map(_on_host, answer))
    if type(answer) is dict:
        return {key: _on_host(value) for key, value in answer.items()}
    return answer
