"""Tensors that have no values, and only remember how they were made.

Running a library's own code on them shows what that code would do to a model's weights, at no cost
in memory or communication.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ._error import Error

_addresses = itertools.count(1 << 48, 1 << 48)


@dataclass(frozen=True, eq=False)
class Source:
    """The values of a tensor that has a name, in a model or in a file."""

    name: str
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Result:
    """The contiguous values of an operator's output. Its tensor arguments are Views.

    If the operator works in place, these are the values of the whole storage that it wrote to.
    """

    operator: Any
    arguments: Sequence[Any]
    options: dict[str, Any]
    output: int = 0


@dataclass(frozen=True, eq=False)
class View:
    """A tensor's values at one moment. `meta` says where they lie among those of `node`."""

    node: Source | Result
    meta: torch.Tensor

    def is_whole(self) -> bool:
        size = self.meta.untyped_storage().nbytes()
        return bool(self.meta.is_contiguous() and self.meta.nbytes == size)

    def within(self, storage: torch.Tensor) -> torch.Tensor:
        offset = storage.storage_offset() + self.meta.storage_offset()
        return storage.as_strided(self.meta.shape, self.meta.stride(), offset)


@dataclass(eq=False)
class _Storage:
    """Answers what libraries ask of a storage when they look for tied weights."""

    node: Source | Result
    size: int
    address: int = field(default_factory=lambda: next(_addresses))

    def data_ptr(self) -> int:
        return self.address

    def nbytes(self) -> int:
        return self.size


class Symbolic(torch.Tensor):  # type: ignore[misc]
    """Looks like a tensor on the CPU. Views and writes in place behave as usual."""

    _meta: torch.Tensor
    _storage: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def _over(cls, storage: _Storage, meta: torch.Tensor) -> Symbolic:
        tensor: Symbolic = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device="cpu"
        )
        tensor._meta, tensor._storage = meta, storage
        return tensor

    @classmethod
    def of(cls, node: Source | Result, shape: Sequence[int], dtype: torch.dtype) -> Symbolic:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        return cls._over(_Storage(node, meta.nbytes), meta)

    def now(self) -> View:
        return View(self._storage.node, self._meta)

    def untyped_storage(self) -> _Storage:
        return self._storage

    def data_ptr(self) -> int:
        return int(self._storage.address + self.storage_offset() * self.element_size())

    @property
    def data(self) -> Symbolic:
        return self._over(self._storage, self._meta)

    @data.setter
    def data(self, other: Symbolic) -> None:
        torch.Tensor.data.__set__(self, other)
        self._meta, self._storage = other._meta, other._storage

    def __repr__(self) -> str:
        return f"Symbolic({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, _: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if operator is torch.ops.aten.detach.default:
            return arguments[0].data
        options = options or {}
        outputs = _run_on_meta(operator, arguments, options)
        seen = tree_map_only(Symbolic, Symbolic.now, (arguments, options))
        first = arguments[0]
        if operator._schema.is_mutable:
            if not isinstance(first, Symbolic) or torch.Tag.inplace_view in operator.tags:
                raise _refusal(operator)
            first._storage.node = Result(operator, *seen)
            return first
        numbers = itertools.count()

        def wrap(meta: torch.Tensor) -> Symbolic:
            result = Result(operator, seen[0], seen[1], next(numbers))
            is_alias = isinstance(first, Symbolic) and torch._C._is_alias_of(meta, first._meta)
            if is_alias and meta.dtype == first.dtype:
                return cls._over(first._storage, meta)
            return cls.of(result, meta.shape, meta.dtype)

        return tree_map_only(torch.Tensor, wrap, outputs)


class SymbolicZeros(TorchDispatchMode):  # type: ignore[misc]
    """Makes `torch.zeros` and `torch.eye` symbolic, so that symbolic values can be added."""

    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        dtype = options.get("dtype") or torch.get_default_dtype()
        is_blank = operator in (torch.ops.aten.zeros.default, torch.ops.aten.eye.default)
        if not is_blank or not dtype.is_floating_point:
            return operator(*arguments, **options)
        shape = operator(*arguments, **{**options, "device": "meta"}).shape
        return Symbolic.of(Result(operator, arguments, options), shape, dtype)


def _refusal(operator: Any) -> Error:
    return Error(
        f"the library's code for this save or load calls {operator} on the weights, which needs "
        "their values. Inside `with zs.GatheredParameters(model, source_rank=0):`, call the "
        "library's own function in place of zeroshard's, such as merge_and_unload."
    )


def _run_on_meta(operator: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    def meta_of(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Symbolic):
            return tensor._meta
        # A mask decides the shape of the result.
        return tensor if tensor.dtype == torch.bool else tensor.to("meta")

    arguments, options = tree_map_only(torch.Tensor, meta_of, (arguments, options))
    try:
        return operator(
            *arguments, **{**options, **({"device": "meta"} if "device" in options else {})}
        )
    except (NotImplementedError, RuntimeError) as error:
        # Other errors, as for shapes that do not fit, are those that real tensors would give.
        if "meta" not in str(error).lower():
            raise
        raise _refusal(operator) from error


def sources_of(view: View, seen: set[Source | Result] | None = None) -> Iterator[Source]:
    seen = set() if seen is None else seen
    node = view.node
    if node in seen:
        return
    seen.add(node)
    if isinstance(node, Source):
        yield node
        return
    for operand in tree_leaves((node.arguments, node.options)):
        if isinstance(operand, View):
            yield from sources_of(operand, seen)


def replay(view: View, read: Callable[[Source], torch.Tensor]) -> torch.Tensor:
    """Computes the real values. `read` gives those of a source, as a vector."""
    known: dict[Source | Result, torch.Tensor] = {}

    def storage_of(node: Source | Result) -> torch.Tensor:
        if node not in known:
            known[node] = read(node) if isinstance(node, Source) else run(node)
        return known[node]

    def run(result: Result) -> torch.Tensor:
        given = (result.arguments, result.options)
        arguments, options = tree_map_only(
            View, lambda each: each.within(storage_of(each.node)), given
        )
        if not result.operator._schema.is_mutable:
            outputs = tree_leaves(result.operator(*arguments, **options))
            return outputs[result.output].contiguous().view(-1)
        written = storage_of(result.arguments[0].node).clone()
        result.operator(result.arguments[0].within(written), *arguments[1:], **options)
        return written

    values = view.within(storage_of(view.node))
    known.clear()
    return values
