"""Logits that are computed only if a program reads them.

A model's head returns `Logits`. They follow what models do on the way to their loss: reshaping,
scaling and a soft cap. `cross_entropy` then runs in tiles, and any other call gets the real values.
So the model's own code still decides the labels' shift and the loss's divisor.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from .. import _C
from .._error import Error

_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "is_cuda"),
    *("is_cpu", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex"),
    *("requires_grad", "grad_fn", "is_leaf", "element_size", "__hash__"),
}
_RESHAPES = ("view", "reshape", "flatten")
_SHARING = (*_RESHAPES, "__getitem__", "contiguous", "float", "to")
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class Head:
    """One call of a model's output layer.

    Attributes:
        before_read: Is called before the whole logits are computed.
    """

    def __init__(self, layer: nn.Linear, divides: bool, before_read: Callable[[], None]) -> None:
        self.weight, self.bias, self.divides = layer.weight, layer.bias, divides
        self.before_read = before_read
        kind = self.weight.device.type
        self._autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._tensors = [each for each in (self.weight, self.bias) if each is not None]
        self._versions = [each._version for each in self._tensors]
        # The logits may be read after a step. This copy is freed with the model's output.
        self._before_step = [
            each.detach().clone() if each.requires_grad else each for each in self._tensors
        ]

    def dtype(self) -> torch.dtype:
        _, dtype, is_cast = self._autocast
        return dtype if is_cast and self.weight.dtype != torch.float64 else self.weight.dtype

    def has_changed(self) -> bool:
        return [each._version for each in self._tensors] != self._versions

    def as_then(self) -> Any:
        return torch.autocast(*self._autocast)

    def run(self, hidden: Tensor) -> Tensor:
        self.before_read()
        if self.has_changed() and self._before_step[0] is self.weight:
            raise Error("the head's weight has been replaced since these logits. Read them first.")
        with self.as_then():
            return functional.linear(
                hidden, *self._before_step if self.has_changed() else self._tensors
            )


@dataclasses.dataclass(frozen=True)
class _Form:
    """The values are `inner * x` for the head's output x, or with a cap, `outer * tanh` of that."""

    head: Head
    hidden: Tensor
    dtype: torch.dtype
    inner: float = 1.0
    outer: float | None = None

    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.head.weight.shape[0])

    def times(self, factor: object) -> _Form | None:
        if not isinstance(factor, (int, float)) or factor <= 0:
            return None
        if self.outer is None:
            return dataclasses.replace(self, inner=self.inner * factor)
        return dataclasses.replace(self, outer=self.outer * factor)

    def after(
        self, name: str, call: Callable[[Tensor], Tensor], rest: tuple[Any, ...]
    ) -> _Form | None:
        """The form of `call`'s result, if it has one. `rest` are the other positional arguments."""
        if name in ("mul", "__mul__", "__rmul__") and len(rest) == 1:
            return self.times(rest[0])
        if name in ("div", "__div__", "__truediv__") and len(rest) == 1:
            return (
                self.times(1 / rest[0]) if isinstance(rest[0], (int, float)) and rest[0] else None
            )
        if name == "tanh" and self.outer is None:
            return dataclasses.replace(self, outer=1.0)
        if name in ("contiguous", "float", "to"):
            probe = call(torch.empty(0, dtype=self.dtype, device=self.hidden.device))
            is_exact = (
                probe.is_floating_point()
                and torch.promote_types(self.dtype, probe.dtype) == probe.dtype
            )
            stays = is_exact and probe.device == self.hidden.device
            return dataclasses.replace(self, dtype=probe.dtype) if stays else None
        if name in _RESHAPES:
            probe = call(torch.empty(self.shape(), dtype=self.dtype, device="meta"))
            if probe.dtype == self.dtype and probe.shape[-1] == self.shape()[-1]:
                rows = self.hidden.reshape(*probe.shape[:-1], self.hidden.shape[-1])
                return dataclasses.replace(self, hidden=rows)
        if name == "__getitem__" and _picks_rows(rest[0], self.hidden.dim()):
            return dataclasses.replace(self, hidden=self.hidden[rest[0]])
        return None

    def cross_entropy(self, *arguments: Any, **options: Any) -> Tensor | None:
        """None if the call needs more than one weight for all tokens."""
        bound = _CROSS_ENTROPY.bind(*arguments, **options)
        bound.apply_defaults()
        given, head = bound.arguments, self.head
        targets = given["target"]
        is_plain = all(given[key] is None for key in ("weight", "size_average", "reduce"))
        fits = self.hidden.dim() == 2 and targets.shape == self.hidden.shape[:1]
        if (
            not (is_plain and fits)
            or given["label_smoothing"]
            or given["reduction"] not in ("sum", "mean")
        ):
            return None
        targets = targets.masked_fill(targets == given["ignore_index"], -100)
        rows, own, split = self.hidden, targets, None
        if head.divides:
            split = _C.SequenceSplit(head.weight, len(targets), [targets])
            rows, own = split.cut(rows, 0, None), split.cut(targets, 0, -100)
        shaping = _C.LogitOptions(head.bias, self.inner * (self.outer or 1), self.outer or 0)
        with head.as_then():
            total = _C.tiled_cross_entropy(rows, head.weight, own, shaping)
        count = (targets != -100).sum()
        # With no label, the divisor is often 0. PyTorch's gradients are then 0, and not NaN.
        total = torch.where(count > 0, split.sum(total) if split else total, 0)
        return total / count if given["reduction"] == "mean" else total


def _picks_rows(index: Any, dimensions: int) -> bool:
    """Whether indexing leaves the last dimension alone."""
    if isinstance(index, Tensor):
        return bool(index.dtype != torch.bool or index.dim() < dimensions) and dimensions > 1
    parts = index if isinstance(index, tuple) else (index,)
    if not all(each is ... or isinstance(each, (slice, int)) for each in parts):
        return False
    reaches_last = ... in parts or len(parts) == dimensions
    return not reaches_last or parts[-1] == slice(None)


class _Defer(torch.autograd.Function):  # type: ignore[misc]
    """Only another Function's backward comes here, since its `apply` gets no real values."""

    @staticmethod
    def forward(context: Any, form: _Form, *sources: Tensor | None) -> Tensor:
        context.form = form
        return Tensor._make_wrapper_subclass(
            Logits, form.shape(), dtype=form.dtype, device=form.hidden.device
        )

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        form: _Form = context.form
        hidden, weight = form.hidden.to(form.head.dtype()), form.head.weight.to(form.head.dtype())
        if form.outer is not None:
            slope = 1 - torch.tanh(form.head.run(form.hidden) * form.inner).square()
            gradient = gradient * slope * form.outer
        gradient = (gradient * form.inner).to(hidden.dtype)
        rows = gradient.reshape(-1, weight.shape[0])
        to_weight = (
            rows.T @ hidden.reshape(-1, weight.shape[1]) if context.needs_input_grad[2] else None
        )
        return None, gradient @ weight, to_weight, None if form.head.bias is None else rows.sum(0)


class Logits(Tensor):  # type: ignore[misc]
    """A tensor with no data of its own."""

    _form: _Form
    _parent: Logits | None  # None for the head's own output.
    _call: Callable[[Tensor], Tensor]  # Makes the values from the parent's, or the hidden states.
    _may_share: bool  # Whether that call may return the parent's memory.
    _values: Tensor | None
    _is_bypassed = False  # Whether a result's gradient goes past this tensor, to the head.

    @staticmethod
    def of(head: Head, hidden: Tensor) -> Logits:
        return Logits._make(_Form(head, hidden, head.dtype()), None, head.run, may_share=False)

    @staticmethod
    def _make(
        form: _Form, parent: Logits | None, call: Callable[[Tensor], Tensor], *, may_share: bool
    ) -> Logits:
        made: Logits = _Defer.apply(form, form.hidden, form.head.weight, form.head.bias)
        made._form, made._parent, made._call = form, parent, call
        made._may_share, made._values = may_share, None
        return made

    def _is_read(self) -> bool:
        """Once the values exist, the program may have written to them."""
        return self._values is not None or (self._parent is not None and self._parent._is_read())

    def _compute(self) -> Tensor:
        """The values as they were when this tensor was made, whatever has been written since."""
        return self._call(
            self._parent._compute() if self._parent is not None else self._form.hidden
        )

    def _read(self, *, keeps: bool = True) -> Tensor:
        if self._values is not None:
            return self._values
        with torch.set_grad_enabled(self.requires_grad):
            if self._parent is None or not self._may_share:
                values = self._compute()
            else:
                may_be_written = self._parent._is_read()
                whole = self._parent._read(keeps=keeps)
                values = self._call(whole)
                is_copy = values.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr()
                if is_copy and may_be_written:
                    values = self._compute()
        self._values = values if keeps else None
        return values

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        name = function.__name__
        if (function.__self__.__name__ if name == "__get__" else name) in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        first, rest = next(iter(arguments), None), tuple(arguments[1:])
        if name in ("register_hook", "retain_grad") and getattr(first, "_is_bypassed", False):
            raise Error(
                f"{name} cannot follow the logits of a tiled loss, which have no gradient of their "
                'own. Remove "zeroshard.tiled_loss" and "sequence_parallel_size" from the config.'
            )
        if (
            isinstance(first, Logits)
            and not first._is_read()
            and not first._form.head.has_changed()
        ):
            if function is functional.cross_entropy:
                if (loss := first._form.cross_entropy(*arguments, **options)) is not None:
                    first._is_bypassed = True
                    return loss
            elif not (name == "div" and options) and "out" not in options:

                def call(tensor: Tensor) -> Tensor:
                    return function(tensor, *rest, **options)

                if form := first._form.after(name, call, rest):
                    first._is_bypassed = True
                    return Logits._make(form, first, call, may_share=name in _SHARING)
        arguments, options = tree_map_only(Logits, Logits._read, (arguments, options))
        return function(*arguments, **options)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        """For C++ code, whose calls skip `__torch_function__`."""
        arguments, options = tree_map_only(
            Logits, lambda each: each._read(keeps=False).detach(), (arguments, options or {})
        )
        return function(*arguments, **options)
