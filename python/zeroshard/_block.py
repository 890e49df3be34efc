"""`with` blocks for the library's scope guards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _C

if TYPE_CHECKING:
    from typing_extensions import Self


class Block(contextlib.ContextDecorator):
    """Each `with` statement opens a new guard, so one object can be used again, or nested."""

    def __init__(self, open_guard: Callable[[], _C.Block]) -> None:
        self._open_guard = open_guard
        self._guards: list[_C.Block] = []

    def __enter__(self) -> Self:
        self._guards.append(self._open_guard())
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._guards.pop().end(failure is not None)
