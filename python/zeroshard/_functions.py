"""Makes each `autograd.Function` one operation on the weights that it is given.

Those weights are whole for its forward, so that a kernel can take their pointers, and again for its
backward if it has kept them. However often it reads them, that is one use on every rank.

Each subclass's own methods are wrapped, because libraries bind `apply` when they are imported.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from . import _C, _compile
from ._block import Block
from ._model import managed_among
from ._patches import require

Method = Callable[..., Any]


def _run(weights: list[torch.Tensor], method: Method, *arguments: Any, **options: Any) -> Any:
    with contextlib.ExitStack() as blocks:
        if weights:
            blocks.enter_context(Block(lambda: _C.one_operation(weights)))
        if _C.in_scope():  # A kernel's outputs must have their memory at once.
            blocks.enter_context(Block(_C.pause))
        return method(*arguments, **options)


def _note_kept(arguments: Iterable[Any]) -> None:
    context: Any = next(iter(arguments), None)
    if isinstance(context, FunctionCtx):
        context._zeroshard_weights = managed_among([context.to_save, *vars(context).values()])


def _wrap_forward(method: Method, is_compiled: bool) -> Method:
    @functools.wraps(method)
    def forward(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return method(*arguments, **options)
        weights = managed_among([*arguments, *options.values()])
        if is_compiled:
            _compile.refuse_whole_model(weights)
        result = _run(weights, method, *arguments, **options)
        _note_kept(arguments)
        return result

    return forward


def _wrap_setup(method: Method, is_compiled: bool) -> Method:
    @functools.wraps(method)
    def setup_context(*arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        if not torch.compiler.is_dynamo_compiling():
            _note_kept(arguments)
        return result

    return setup_context


def _wrap_backward(method: Method, is_compiled: bool) -> Method:
    @functools.wraps(method)
    def backward(context: Any, *gradients: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return method(context, *gradients, **options)
        weights = getattr(context, "_zeroshard_weights", [])
        return _run(weights, method, context, *gradients, **options)

    return backward


_WRAPPERS = {
    "forward": _wrap_forward,
    "setup_context": _wrap_setup,
    "backward": _wrap_backward,
    "vjp": _wrap_backward,
}


def _wrap(kind: type[Function]) -> None:
    # PyTorch's own Functions use only operators, except for those that hold a compiled graph.
    is_compiled = kind.__module__.startswith("torch._functorch._aot_autograd")
    if kind.__module__.startswith("torch.") and not is_compiled:
        return
    for name, wrap in _WRAPPERS.items():
        method = getattr(kind, name)
        if hasattr(method, "_zeroshard_wrapper"):
            method = method.__wrapped__
        if method is getattr(Function, name):
            continue
        if inspect.ismethod(method):  # A class method must get this class, and not its base.
            method = types.MethodType(method.__func__, kind)
        wrapper: Any = wrap(method, is_compiled)
        wrapper._zeroshard_wrapper = True
        setattr(kind, name, staticmethod(wrapper))


def _wrap_subclasses(base: type[Function]) -> None:
    for kind in base.__subclasses__():
        _wrap(kind)
        _wrap_subclasses(kind)


def install() -> None:
    for name in _WRAPPERS:
        require(Function, name)
    _wrap_subclasses(Function)

    def init_subclass(kind: type[Function], /, **options: Any) -> None:
        super(Function, kind).__init_subclass__(**options)
        _wrap(kind)

    Function.__init_subclass__ = classmethod(init_subclass)
