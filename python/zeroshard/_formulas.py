"""Turns symbolic tensors into the conversions that the C++ library evaluates and records.

docs/checkpoint-format.md lists the operations of a formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _C
from ._symbolic import Result, Source, Symbolic, View, replay, sources_of

Formula = str | dict[str, Any]

_MOST_CONSTANTS = 1 << 16
# The JSON of a checkpoint nests two levels for each, and may nest 64.
_DEEPEST = 24


class _UnrecordableError(Exception):
    """No operation of a formula does this."""


def _view(of: Formula, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> Formula:
    return {"op": "view", "of": [of], "offset": offset, "sizes": [*sizes], "strides": [*strides]}


def _formula(value: Any, shape: Sequence[int] | None = None) -> Formula:
    """Takes a View, a real tensor or a number, and broadcasts it to `shape`."""
    if isinstance(value, View):
        meta = value.meta if shape is None else value.meta.expand(shape)
        node = value.node
        whole = node.name if isinstance(node, Source) else _result(node)
        if meta.numel() == value.meta.numel() and value.is_whole():
            return whole
        return _view(whole, meta.storage_offset(), meta.shape, meta.stride())
    real = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
    if real.numel() > _MOST_CONSTANTS or real.is_complex():
        raise _UnrecordableError
    values = (real.long() if real.dtype == torch.bool else real).flatten().tolist()
    constant = {"op": "constant", "of": [], "values": values}
    if shape is None:
        return constant
    return _view(constant, 0, shape, real.contiguous().expand(shape).stride())


def _shape(value: View | torch.Tensor) -> torch.Size:
    return value.meta.shape if isinstance(value, View) else value.shape


def _join(parts: list[Any], dim: int) -> Formula:
    parts = [each for each in parts if _shape(each).numel() > 0] or parts
    rows = math.prod(_shape(parts[0])[:dim])
    return {"op": "join", "of": [_formula(each) for each in parts], "rows": max(rows, 1)}


def _cat(parts: list[Any], dim: int = 0) -> Formula:
    return _join(parts, dim)


def _stack(parts: list[Any], dim: int = 0) -> Formula:
    return _join(parts, dim % (len(_shape(parts[0])) + 1))


def _select(source: Any, dim: int, index: Any) -> Formula:
    if not isinstance(source, View) or isinstance(index, View) or index.dtype == torch.bool:
        raise _UnrecordableError
    runs: list[list[int]] = []
    for place in (index.flatten() % source.meta.shape[dim]).tolist():
        if runs and sum(runs[-1]) == place:
            runs[-1][1] += 1
        else:
            runs.append([place, 1])
    if not 0 < len(runs) <= 1024:
        raise _UnrecordableError
    return _join([View(source.node, source.meta.narrow(dim, *run)) for run in runs], dim)


def _index(source: Any, indices: list[Any]) -> Formula:
    if any(each is not None for each in indices[:-1]):
        raise _UnrecordableError
    return _select(source, len(indices) - 1, indices[-1])


def _convert(source: View, dtype: torch.dtype | None = None, **_: Any) -> Formula:
    """A change of precision is left out, so that the values are rounded only when written."""
    if dtype is not None and dtype != source.meta.dtype and not dtype.is_floating_point:
        raise _UnrecordableError
    return _formula(source)


def _elementwise(kind: str, first: Any, second: Any) -> Formula:
    if not isinstance(first, View) or not first.meta.is_floating_point():
        raise _UnrecordableError
    if kind == "multiply" and isinstance(second, (int, float)):
        return {"op": kind, "of": [_formula(first)], "by": second}
    other = () if isinstance(second, (int, float)) else _shape(second)
    shape = torch.broadcast_shapes(first.meta.shape, other)
    return {"op": kind, "of": [_formula(first, shape), _formula(second, shape)]}


def _add(first: Any, second: Any, alpha: float = 1) -> Formula:
    if alpha != 1:
        raise _UnrecordableError
    return _elementwise("add", first, second)


def _product(left: Any, right: Any) -> Formula:
    sizes = [math.prod(_shape(left)[:-2]), *_shape(left)[-2:], _shape(right)[-1]]
    return {"op": "product", "of": [_formula(left), _formula(right)], "sizes": sizes}


_OPERATORS: dict[str, Callable[..., Formula]] = {
    "clone": lambda source, **_: _formula(source),
    "_to_copy": _convert,
    "copy": lambda target, source, *_: _formula(source, target.meta.shape),
    "cat": _cat,
    "stack": _stack,
    "index": _index,
    "index_select": _select,
    "embedding": lambda weight, index, *_: _select(weight, 0, index),
    "new_zeros": lambda _, shape, **__: _formula(0, shape),
    "zeros": lambda shape, **_: _formula(0, shape),
    "add": _add,
    "mul": lambda first, second: _elementwise("multiply", first, second),
    "mm": _product,
    "bmm": _product,
}


def _result(result: Result) -> Formula:
    name = result.operator.overloadpacket.__name__
    arguments = result.arguments
    if result.operator._schema.is_mutable:
        target, name = arguments[0], name.removesuffix("_")
        if not target.is_whole():
            # Scaling every element gives the same storage through any view, as a transposed one.
            if (
                name != "mul"
                or not isinstance(arguments[1], (int, float))
                or not _covers(target.meta)
            ):
                raise _UnrecordableError
            flat = target.meta.as_strided([target.meta.numel()], [1], 0)
            arguments = (View(target.node, flat), *arguments[1:])
    if name not in _OPERATORS:
        raise _UnrecordableError
    return _OPERATORS[name](*arguments, **result.options)


def _covers(meta: torch.Tensor) -> bool:
    """A view that is written to has no element twice."""
    return bool(meta.nbytes == meta.untyped_storage().nbytes())


def _depth(formula: Formula) -> int:
    return 0 if isinstance(formula, str) else 1 + max(map(_depth, formula["of"]), default=0)


class Conversions:
    """Describes tensors for the C++ library, and computes those that no formula can express."""

    def __init__(self) -> None:
        self._computed: list[View | torch.Tensor] = []

    def describe(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        value = tensor.now() if isinstance(tensor, Symbolic) else tensor.detach()
        try:
            formula = _formula(value)
            if _depth(formula) > _DEEPEST:
                raise _UnrecordableError
        except _UnrecordableError:
            names = [each.name for each in sources_of(value)] if isinstance(value, View) else []
            index = len(self._computed)
            formula = {"op": "call", "of": names, "index": index, "numel": tensor.numel()}
            self._computed.append(value)
        dtype = _C.dtype_name(tensor.dtype, name)
        return {"name": name, "dtype": dtype, "shape": [*tensor.shape], "formula": formula}

    def compute(self, index: int, operands: list[torch.Tensor]) -> torch.Tensor:
        value = self._computed[index]
        if not isinstance(value, View):
            return value
        given = dict(zip(sources_of(value), operands, strict=True))
        return replay(value, lambda source: given[source].to("cpu", source.dtype))
