"""A square linear layer whose weight is read by a Triton kernel, in forward and in backward."""

# mypy: allow-subclassing-any, allow-untyped-decorators, disable-error-code="import-not-found"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def _multiply_row(
    x: Any, weight: Any, out: Any, down: Any, across: Any, width: tl.constexpr
) -> None:
    index = tl.arange(0, width)
    row = tl.program_id(0) * width + index
    matrix = tl.load(weight + index[:, None] * down + index[None, :] * across)
    tl.store(out + row, tl.sum(matrix * tl.load(x + row)[None, :], axis=1))


def _multiply(x: Any, weight: Any, transposed: bool) -> Any:
    rows, width = x.shape
    out = x.new_zeros(rows, width)  # Triton's interpreter reads it too.
    strides = (width, 1) if transposed else (1, width)
    _multiply_row[(rows,)](x.contiguous(), weight, out, *strides, width)
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any) -> Any:
        context.save_for_backward(x, weight)
        return _multiply(x, weight, transposed=True)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        x, weight = context.saved_tensors
        return _multiply(gradient, weight, transposed=False), gradient.t() @ x


class TritonLinear(nn.Linear):
    def forward(self, x: Any) -> Any:
        return _Product.apply(x, self.weight)
