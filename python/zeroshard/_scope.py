"""ZeroInit, and what torch.nn must do differently inside it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from . import _C, _libraries, _loading, _whole
from ._block import Block
from ._config import Config, ConfigLike
from ._job import Mesh, enter_library
from ._patches import Call, Patch

_TRUNCATION = ("tensor", "mean", "std", "a", "b", "generator")


class ZeroInit(Block):
    """A `with` block in which the modules that this thread builds get sharded parameters.

    All ranks must run the same code in the block. Blocks nest, and the `from_pretrained` of
    transformers and diffusers works in them. An option that is left out is taken from `config`,
    or else from the enclosing block, or else from the job's defaults.

    Args:
        config: A dict, the path of a JSON file, or a `Config`.
        mesh: The ranks among which each parameter is sharded.
        device: Where the shards live.
        dtype: The dtype of the parameters. An engine keeps it, whatever its config's precision.
    """

    _follows_rank_0 = False  # See ShardingSpec in C++.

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
            _libraries.install()
            return _C.open_scope(
                native, mesh._native if mesh else None, place, dtype, self._follows_rank_0
            )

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
    """Only its registration shows that a tensor is a parameter."""
    if parameter is None or nn.parameter.is_lazy(parameter):
        return
    if _C.in_scope():
        _libraries.install()
        _loading.declare(parameter)
    elif not _C.is_paused() and not _C.is_intercepted(parameter):
        _whole.note_built_outside(parameter)
        # PEFT may have been imported since the last scope, to wrap its model.
        if _whole.has_sharded():
            _libraries.install()


def _copy_parameter(call: Call) -> Any:
    """A module's deep copy does not register its parameters."""
    copy = call.run()
    if _C.in_scope():
        _loading.declare(copy)
    elif _C.prepare_access(call["self"]) == _C.Access.SHARDED and not _C.is_paused():
        _whole.note_copied_outside()
    return copy


def _flatten_recurrent(call: Call) -> None:
    """For cuDNN, PyTorch would move all of a module's weights into one whole buffer."""
    if not any(map(_C.is_intercepted, call["self"].parameters())):
        call.run()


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


def _truncated_normal(call: Call) -> Any:
    """PyTorch's own method reads the tensor in a loop, so every rank would need all of it."""
    tensor, mean, std, a, b, generator = (call[name] for name in _TRUNCATION)
    # Far out in a tail, the inverse has too few distinct values.
    if std > 0 and a - 2 * std < mean < b + 2 * std and _C.is_intercepted(tensor):
        return _draw_truncated_normal(tensor, mean, std, a, b, generator)
    return call.run()


def install() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_declare)

    def applies() -> bool:
        return not torch.compiler.is_dynamo_compiling()

    Patch(nn.init, "_no_grad_trunc_normal_", _TRUNCATION, _truncated_normal, applies).install()
    Patch(nn.Parameter, "__deepcopy__", ["self"], _copy_parameter, applies).install()
    Patch(nn.RNNBase, "flatten_parameters", ["self"], _flatten_recurrent, applies).install()
