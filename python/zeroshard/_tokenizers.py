"""The tokenizer that a model came with."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from . import _C, _origins, _stock

# transformers reads these, but no longer writes them. So they would overrule a tokenizer that the
# user saves into the folder later.
_LEGACY_FILES = ("special_tokens_map.json", "added_tokens.json")


@functools.cache
def _print_once(folder: Path) -> None:
    print(
        f"zeroshard: the model's vocabulary is no longer that of {folder}, so that tokenizer is "
        "not saved with it. Call tokenizer.save_pretrained on the same folder.",
        file=sys.stderr,
    )


def _has_own_vocabulary(model: Any, folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        config = json.loads((folder / "config.json").read_bytes())
        before = (config.get("text_config") or config).get("vocab_size")
        now = getattr(model.config.get_text_config(), "vocab_size", None)
        return bool(before and now and before != now)
    return False


def _without_legacy_files(folder: Path, files: dict[str, bytes], scratch: Path) -> dict[str, bytes]:
    transformers = importlib.import_module("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # It needs its own code, or a library that is not installed.
        return files
    tokenizer.save_pretrained(scratch)
    kept = {name: each for name, each in files.items() if name not in _LEGACY_FILES}
    return kept | _C.companion_files(scratch)


def inherited_by(model: Any, scratch: Path) -> dict[str, bytes]:
    """The files of the tokenizer, the chat templates and the processor, by name."""
    folder = _origins.folder_of(model) if _stock.is_transformer(model) else None
    files = _C.companion_files(folder) if folder else {}
    files.pop("generation_config.json", None)
    if folder is None or not files:
        return {}
    if _has_own_vocabulary(model, folder):
        _print_once(folder)
        return {}
    if any(name in files for name in _LEGACY_FILES):
        return _without_legacy_files(folder, files, scratch)
    return files
