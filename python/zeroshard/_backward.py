"""Tells the library when the program runs a backward pass of its own, and when it clips."""

from __future__ import annotations

import functools
from typing import Any

import torch

from . import _C
from ._patches import Call, Patch, require


def _clip(call: Call) -> Any:
    """A rank with an empty batch has no gradients until it has served the other ranks' passes."""
    given = call["parameters"]
    parameters = [given] if isinstance(given, torch.Tensor) else list(given)
    order = call.get("norm_type")
    _C.wait_for_gradients(parameters, order is not None and float(order) == 2)
    return call.run(parameters=parameters)


@functools.cache
def install() -> None:
    Patch(torch.nn.utils, "clip_grad_norm_", ["parameters"], _clip, _C.has_plain_loop).install()
    Patch(torch.nn.utils, "clip_grad_value_", ["parameters"], _clip, _C.has_plain_loop).install()
    original = require(torch.autograd, "_engine_run_backward", ["t_outputs"])

    @functools.wraps(original)
    def run_backward(roots: Any, gradients: Any, *arguments: Any, **options: Any) -> Any:
        if not _C.has_plain_loop():
            return original(roots, gradients, *arguments, **options)
        results = []

        def run(scale: float) -> None:
            scaled = tuple(
                each if scale == 1 or each is None else each * scale for each in gradients
            )
            results.append(original(roots, scaled, *arguments, **options))

        tensors = [each for each in roots if isinstance(each, torch.Tensor)]
        _C.run_backward(tensors, options["accumulate_grad"], run)
        return results[0]

    torch.autograd._engine_run_backward = run_backward
