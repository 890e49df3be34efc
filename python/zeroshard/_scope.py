"""ZeroInit, and what torch.nn must do differently inside it."""

from __future__ import annotations

import functools
import math

import torch
from torch import nn

from . import _C, _pretrained
from ._block import Block
from ._config import Config, ConfigLike
from ._job import Mesh, enter_library


class ZeroInit(Block):
    """A `with` block in which the modules that this thread builds get sharded parameters.

    All ranks must run the same code in the block. Blocks nest, and transformers'
    `from_pretrained` works in them. An option that is left out is taken from `config`, or else
    from the enclosing block, or else from the job's defaults.

    Args:
        config: A dict, the path of a JSON file, or a `Config`.
        mesh: The ranks among which each parameter is sharded.
        device: Where the shards live.
        dtype: The dtype of the parameters. An engine keeps it, whatever its config's precision.
    """

    def __init__(
        self,
        config: ConfigLike | None = None,
        *,
        mesh: Mesh | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        native = None if config is None else Config(config)._native
        place = None if device is None else torch.device(device)

        def open_scope() -> _C.Block:
            enter_library()
            _pretrained.install_early()
            return _C.open_scope(native, mesh._native if mesh else None, place, dtype)

        super().__init__(open_scope)

    @staticmethod
    def current_mesh() -> Mesh:
        """Returns the mesh of the innermost scope, or `Mesh.solo()` if there is none now."""
        enter_library()
        return Mesh._of(_C.current_mesh())

    class Pause(Block):
        """A `with` block in which new tensors and modules are ordinary, even inside a scope."""

        def __init__(self) -> None:
            super().__init__(_C.pause)


def _declare(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Only its registration shows that a tensor is a parameter if the tensor is frozen."""
    if parameter is None or not _C.in_scope() or nn.parameter.is_lazy(parameter):
        return
    _pretrained.install()
    if not _pretrained.is_loading():
        _C.declare_parameter(parameter)


def _draw_truncated_normal(
    tensor: torch.Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    generator: torch.Generator | None,
) -> torch.Tensor:
    """Inverts the distribution function, which takes only operations that a scope can record."""
    # The inverse of the error function is infinite at 1, which fp32 must therefore not reach.
    edge = 1 - 2.0**-24
    low, high = (max(-edge, min(edge, math.erf((x - mean) / std / math.sqrt(2)))) for x in (a, b))
    with torch.no_grad():
        is_wide = tensor.element_size() >= 4
        values = tensor if is_wide else torch.empty_like(tensor, dtype=torch.float32)
        values.uniform_(low, high, generator=generator).erfinv_()
        values.mul_(std * math.sqrt(2)).add_(mean).clamp_(min=a, max=b)
        return tensor if is_wide else tensor.copy_(values)


def install() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_declare)
    rejection_sampling = nn.init._no_grad_trunc_normal_

    # PyTorch's own method reads the tensor in a loop, so every rank would need all of it.
    @functools.wraps(rejection_sampling)
    def truncated_normal(
        tensor: torch.Tensor,
        mean: float,
        std: float,
        a: float,
        b: float,
        generator: torch.Generator | None = None,
    ) -> torch.Tensor:
        # Far out in a tail, the inverse has too few distinct values.
        invertible = std > 0 and a - 2 * std < mean < b + 2 * std
        ours = invertible and _C.is_intercepted(tensor)
        draw = _draw_truncated_normal if ours else rejection_sampling
        return draw(tensor, mean, std, a, b, generator)

    nn.init._no_grad_trunc_normal_ = truncated_normal
