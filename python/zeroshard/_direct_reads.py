"""Finds the layers whose weight a model reads without calling the layer.

An adapter from `add_lora` acts on every read of its weight, and PEFT's only in the layer's call. On
such a layer, the same adapter would mean something else in PEFT.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
import weakref
from collections.abc import Iterator

from torch import nn
from torch.utils.hooks import RemovableHandle

from . import _names

# Reading these attributes of a weight computes nothing with it.
_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "requires_grad", "is_cuda"}
_never_called: weakref.WeakKeyDictionary[nn.Module, RemovableHandle] = weakref.WeakKeyDictionary()


def _note_call(layer: nn.Module, _: object) -> None:
    _never_called.pop(layer).remove()


def watch(layer: nn.Module) -> None:
    if layer not in _never_called:
        _never_called[layer] = layer.register_forward_pre_hook(_note_call)


def _definitions(kind: type, method: str) -> Iterator[ast.AST]:
    for base in kind.__mro__:
        # This class reads its layers' weights only on a shortcut for inference.
        if base in (nn.Module, nn.TransformerEncoderLayer) or not callable(vars(base).get(method)):
            continue
        try:
            yield ast.parse(textwrap.dedent(inspect.getsource(vars(base)[method])))
        except (OSError, TypeError, SyntaxError):  # There is no source, as in an interactive shell.
            continue


def _values_used(tree: ast.AST) -> Iterator[str]:
    """The chains of attributes, such as "self.proj.weight", whose values the code may use."""
    for parent in ast.walk(tree):
        is_metadata = isinstance(parent, ast.Attribute) and parent.attr in _METADATA
        is_type_check = isinstance(parent, ast.Call) and ast.unparse(parent.func) == "isinstance"
        if not is_metadata and not is_type_check:
            children = ast.iter_child_nodes(parent)
            yield from (ast.unparse(each) for each in children if isinstance(each, ast.Attribute))


@functools.cache
def _read_by_forward(kind: type) -> set[str]:
    """The chains in `forward`, and in the methods that it calls."""
    used: set[str] = set()
    methods = ["forward"]
    for method in methods:
        for tree in _definitions(kind, method):
            new = {each for each in _values_used(tree) if each.startswith("self.")} - used
            used |= new
            methods += [each[5:] for each in new if each.count(".") == 1]
    return used


def is_read_directly(model: nn.Module, name: str, layer: nn.Module, has_trained: bool) -> bool:
    """Looks at the source of the modules above the layer, and at what training has shown."""
    if has_trained and layer in _never_called:
        return True
    above = model
    parts = name.split(".")
    for depth, part in enumerate(parts):
        above = _names.unwrapped(above)
        kind: type = type(above)
        if ".".join(["self", *parts[depth:], "weight"]) in _read_by_forward(kind):
            return True
        above = above.get_submodule(part)
    return False
