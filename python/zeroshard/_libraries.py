"""Patches the libraries that load and save models, once the program has imported them."""

from __future__ import annotations

import sys
from collections.abc import Callable

from . import _diffusers, _experts, _saving, _transformers
from ._patches import Patch

_waiting: dict[str, Callable[[], list[Patch]]] = {
    "transformers": _transformers.patches,
    "diffusers": _diffusers.patches,
    "peft": lambda: _saving.peft_patches() + _experts.peft_patches(),
}


def install() -> None:
    """If a library fails its checks, nothing of it is patched, and the next call fails again."""
    for name in [name for name in _waiting if name in sys.modules]:
        # Importing the library's modules may register a parameter, which leads here again.
        patches = _waiting.pop(name)
        try:
            checked = patches()
        except BaseException:
            _waiting[name] = patches
            raise
        for patch in checked:
            patch.install()
