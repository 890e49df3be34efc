"""Runs code when the program has imported a module.

Importing a library ahead of the program would come before the variables that the program sets.
"""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

Action = Callable[[Any], None]

_waiting: dict[str, list[Action]] = {}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            for action in _waiting.pop(name, ()):
                action(module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


_finder = _Finder()


def after_import(name: str, action: Action) -> None:
    """Gives the module to `action`, at once if it has been imported already."""
    if name in sys.modules:
        return action(sys.modules[name])
    _waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return None
