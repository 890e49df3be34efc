"""Replaces functions of other libraries, where those have no hook. docs/architecture.md lists all.

A patch checks its target first, so that a new release of a library gives an error that names the
release, and never a model that is silently whole or wrong.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from . import _C
from ._error import Error

_temporary_patches = threading.RLock()


def _refuse(owner: Any, problem: str) -> Error:
    is_module = isinstance(owner, types.ModuleType)
    owner = owner if is_module or isinstance(owner, type) else type(owner)
    library = (owner.__name__ if is_module else owner.__module__).partition(".")[0]
    version = getattr(sys.modules[library], "__version__", "of an unknown version")
    return Error(
        f"zeroshard does not work with {library} {version}, whose {owner.__name__}.{problem}. "
        f"Upgrade zeroshard, or install the {library} that its tools/requirements.txt names."
    )


def require(owner: Any, name: str, arguments: Iterable[str] = ()) -> Any:
    """Returns an attribute of a module, class or object. A function must have `arguments`."""
    if not hasattr(owner, name):
        raise _refuse(owner, f"{name} is missing")
    target = getattr(owner, name)
    for argument in arguments:
        if argument not in inspect.signature(target).parameters:
            raise _refuse(owner, f"{name} has no argument `{argument}`")
    return target


class Call:
    """A call of a patched function. Its arguments can be read and changed by their names."""

    def __init__(self, function: Callable[..., Any], bound: inspect.BoundArguments) -> None:
        self._function, self._bound = function, bound
        bound.apply_defaults()

    def __getitem__(self, name: str) -> Any:
        return self._bound.arguments[name]

    @property
    def first(self) -> Any:
        return self._bound.args[0]

    def _home_of(self, name: str) -> dict[str, Any]:
        arguments = self._bound.arguments
        return arguments if name in arguments else arguments.get("kwargs", {})

    def get(self, name: str) -> Any:
        """For an argument that may also be among `**kwargs`, or be missing."""
        return self._home_of(name).get(name)

    def set(self, name: str, value: Any) -> None:
        self._home_of(name)[name] = value

    def run(self, /, **changes: Any) -> Any:
        """Calls the library's own function, with all the arguments, known or not."""
        self._bound.arguments.update(changes)
        return self._function(*self._bound.args, **self._bound.kwargs)


class Patch:
    """A checked replacement for a function, method, static method or class method.

    Args:
        owner: The module or the class.
        name: The function's name there.
        arguments: The arguments that the replacement reads or changes.
        replacement: What runs in the function's place.
        applies: Says at each call whether the replacement runs. By default it does in a scope.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        arguments: Iterable[str],
        replacement: Callable[[Call], Any],
        applies: Callable[[], bool] = _C.in_scope,
    ) -> None:
        require(owner, name, arguments)
        self._owner, self._name = owner, name
        self._replacement, self._applies = replacement, applies

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """Installs the patch for a block. Other threads keep the library's own function."""
        thread = threading.get_ident()
        self._applies = lambda: threading.get_ident() == thread
        with _temporary_patches:
            found = inspect.getattr_static(self._owner, self._name)
            self.install()
            try:
                yield
            finally:
                setattr(self._owner, self._name, found)

    def install(self) -> None:
        found = inspect.getattr_static(self._owner, self._name)
        is_wrapped = isinstance(found, (staticmethod, classmethod))
        original = found.__func__ if is_wrapped else found
        signature = inspect.signature(original)

        @functools.wraps(original)
        def either(*arguments: Any, **options: Any) -> Any:
            if not self._applies():
                return original(*arguments, **options)
            return self._replacement(Call(original, signature.bind(*arguments, **options)))

        setattr(self._owner, self._name, type(found)(either) if is_wrapped else either)
