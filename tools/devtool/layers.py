"""Checks that layers include only the layers below them, and that tests are named after sources."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

# From the lowest to the highest. A layer may include itself and the layers of earlier rows, but no
# other layer of its own row. docs/architecture.md draws the same order.
_ROWS = (
    ("base",),
    ("config", "device"),
    ("kernels",),
    ("comm", "formats"),
    ("parameter",),
    ("dispatch",),
    ("model",),
    ("parallel", "optim", "checkpoint"),
    ("engine", "adapters"),
    ("models", "binding"),
    ("cli", "python"),
)
_HEIGHTS = {layer: height for height, row in enumerate(_ROWS) for layer in row}

# A public header belongs to the layer that implements it.
_PUBLIC_HEADERS = {
    "error.h": "base",
    "export.h": "base",
    "loss.h": "base",
    "config.h": "config",
    "mesh.h": "comm",
    "parameters.h": "model",
    "zero_init.h": "model",
    "experts.h": "parallel",
    "long_sequences.h": "parallel",
    "tensor_parallel.h": "parallel",
    "checkpoint.h": "checkpoint",
    "weights.h": "checkpoint",
    "lora.h": "adapters",
    "engine.h": "engine",
    "optimizer.h": "engine",
    "recompute.h": "engine",
    "zeroshard.h": "binding",
    "models.h": "models",
    "models": "models",
}
_OUTSIDE_SRC = {"models": "models", "cli": "tools/cli", "python": "python/extension"}
# The tests of behaviour on GPUs cut across the layers.
_UNMIRRORED_TESTS = ("gpu",)
_SUFFIXES = (".h", ".cpp", ".cu")
_INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


def _folder_of(root: Path, layer: str) -> Path:
    return root / _OUTSIDE_SRC.get(layer, f"src/{layer}")


def _layer_of(root: Path, path: Path) -> str | None:
    public = root / "include/zeroshard"
    if path.is_relative_to(public):
        return _PUBLIC_HEADERS.get(path.relative_to(public).parts[0])
    return next((name for name in _HEIGHTS if path.is_relative_to(_folder_of(root, name))), None)


def _included_files(root: Path, path: Path) -> Iterator[tuple[int, Path]]:
    """The project's own files that `path` includes, each with the number of its line."""
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        if match := _INCLUDE.match(line):
            beside = [path.parent] if match[1] == '"' else []
            candidates = (folder / match[2] for folder in [*beside, root / "src", root / "include"])
            if found := next((candidate for candidate in candidates if candidate.is_file()), None):
                yield number, found.resolve()


def _include_errors(root: Path) -> Iterator[str]:
    for folder in ("include", "src", *_OUTSIDE_SRC.values()):
        for path in sorted((root / folder).rglob("*")):
            if path.suffix not in _SUFFIXES:
                continue
            name = path.relative_to(root)
            layer = _layer_of(root, path)
            if layer is None:
                yield f"{name} is in no layer. Give it one in tools/devtool/layers.py."
                continue
            for number, included in _included_files(root, path):
                other = _layer_of(root, included)
                if other and other != layer and _HEIGHTS[other] >= _HEIGHTS[layer]:
                    yield (
                        f"{name}:{number}: {layer} includes {included.relative_to(root)}, but "
                        f"{other} is not below {layer}. Move the code, or pass down what it needs."
                    )


def _test_name_errors(root: Path) -> Iterator[str]:
    for test in sorted((root / "tests").rglob("*_test.cpp")):
        layer = test.parent.name
        source = _folder_of(root, layer) / test.name.removesuffix("_test.cpp")
        exists = any(source.with_suffix(suffix).exists() for suffix in _SUFFIXES)
        if not exists and layer not in _UNMIRRORED_TESTS:
            yield (
                f"{test.relative_to(root)}: there is no {source.relative_to(root)}.cpp or .h. "
                "Name a test file after the source that it tests."
            )


def layer_errors(root: Path) -> list[str]:
    """One message for each fault in the checkout at `root`."""
    root = root.resolve()
    return [*_include_errors(root), *_test_name_errors(root)]
