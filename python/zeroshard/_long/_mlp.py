"""Runs transformers' MLPs a tile of tokens at a time."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import nn

from .. import _C, _names
from ._modules import Forward, has_users_hooks, name_of, settings_of, transformers_in, wrap_forward

# These parts of an MLP would look across tokens, or use other weights for each tile.
_NOT_PER_TOKEN = re.compile(
    "Expert|Router|Moe|MoE|Gating|TopK|BatchNorm|GroupNorm|Attention|Conv[123]d"
)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_tiled(module: nn.Module, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
    given = [*arguments, *options.values()]
    is_tokens = len(given) == 1 and isinstance(given[0], torch.Tensor) and given[0].dim() == 3
    inner = (each for each in module.modules() if each is not module)
    is_asked = is_tokens and settings_of(module).tiled_mlp
    if not is_asked or has_users_hooks(inner, "zeroshard.tiled_mlp"):
        return forward(*arguments, **options)
    return _C.tiled(forward, given[0], list(module.parameters()))


def _is_mlp(module: nn.Module) -> bool:
    kinds = [type(each).__name__ for each in module.modules()]
    return kinds[0].lower().endswith("mlp") and not any(map(_NOT_PER_TOKEN.search, kinds))


def _parts_of(module: nn.Module) -> list[nn.Module]:
    """An RMSNorm keeps two copies of its input in fp32, so it is tiled as well."""
    if _is_mlp(module) or type(module).__name__.endswith("RMSNorm"):
        return [module]
    return [part for child in module.children() for part in _parts_of(child)]


def prepare(model: nn.Module) -> str | None:
    """Returns the problem, if there is one."""
    decoders = (_names.unwrapped(each.get_decoder()) for each in transformers_in(model))
    parts = [part for decoder in decoders for part in _parts_of(decoder)]
    if not parts:
        return f"{name_of(model)} has no MLP or RMSNorm of transformers"
    for part in parts:
        wrap_forward(part, _run_tiled)
    return None
