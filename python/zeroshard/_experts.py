"""Runs the experts of transformers' models on the library's dispatch, through their registry."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import _C
from ._patches import Call, Patch, require

_IMPLEMENTATION = "zeroshard"
# A module's attribute that has, by the name of a stack, PEFT's two factors and their scale.
_FACTORS = "_zeroshard_factors"


def stacks_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """Empty unless the module's forward goes through transformers' registry of expert functions."""
    own = vars(module)
    if "has_gate" not in own or "is_transposed" not in own:
        return {}
    names = ("gate_up_proj" if own["has_gate"] else "up_proj", "down_proj")
    stacks = {name: each for name, each in module._parameters.items() if name in names}
    return stacks if len(stacks) == 2 and all(each.dim() == 3 for each in stacks.values()) else {}


def _project(module: Any, name: str, routed: _C.RoutedTokens, rows: torch.Tensor) -> torch.Tensor:
    transposed = module.is_transposed
    output = routed.linear(rows, getattr(module, name), transposed)
    for left, right, scale in vars(module).get(_FACTORS, {}).get(name, ()):
        first, second = (left, right) if transposed else (right, left)
        change = routed.linear(routed.linear(rows, first, transposed), second, transposed)
        output = output.add(change, alpha=scale)
    return output + getattr(module, f"{name}_bias")[routed.experts()] if module.has_bias else output


def _forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    def compute(routed: _C.RoutedTokens) -> torch.Tensor:
        if module.has_gate:
            inner = module._apply_gate(_project(module, "gate_up_proj", routed, routed.rows()))
        else:
            inner = module.act_fn(_project(module, "up_proj", routed, routed.rows()))
        output = _project(module, "down_proj", routed, inner)
        if vars(module).get("has_post_expert_norm"):
            return module._apply_post_expert_norm(output, routed.experts())
        return output

    # A rank whose adapters are turned off must not compute for one whose adapters are on.
    variant = vars(module).get(_FACTORS, {}).get("variant", "")
    return _C.run_experts(
        hidden_states, top_k_index, top_k_weights, module.down_proj, compute, variant
    )


@functools.cache
def _register() -> None:
    """Runs at first use, since `torch.compiler.disable` imports the whole compiler."""
    moe = importlib.import_module("transformers.integrations.moe")
    forward = torch.compiler.disable(_forward)
    require(moe, "ALL_EXPERTS_FUNCTIONS").register(_IMPLEMENTATION, forward)


def _take_over(module: nn.Module) -> None:
    _register()
    if require(module.config, "_experts_implementation_internal") != _IMPLEMENTATION:
        # Other models may share the config, and `generate` switches its implementation.
        module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = _IMPLEMENTATION


def follow(model: nn.Module) -> None:
    """Call this when the model's stacks may have been divided, quantized or given adapters."""
    for module in model.modules():
        if any(map(_C.suits_run_experts, stacks_of(module).values())):
            _take_over(module)


@contextlib.contextmanager
def _with_factors(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    own = vars(wrapper.get_base_layer())
    outer = own.get(_FACTORS, {})
    own[_FACTORS] = outer | {
        wrapper.parameter_name: [wrapper.get_delta_factors(each) for each in adapters],
        "variant": f"{outer.get('variant', '')} {adapters}",
    }
    try:
        yield
    finally:
        own[_FACTORS] = outer


def _activate_adapters(call: Call) -> Any:
    """PEFT would add the adapters to a whole copy of the stack, and keep that for backward."""
    wrapper, module = call["self"], call["self"].get_base_layer()
    stack = stacks_of(module).get(wrapper.parameter_name)
    if stack is None or not _C.is_intercepted(stack):
        return call.run()
    _take_over(module)
    return _with_factors(wrapper, [a for a in call["active_adapters"] if a in wrapper.lora_A])


def peft_patches() -> list[Patch]:
    wrapper = require(importlib.import_module("peft.tuners.lora.layer"), "ParamWrapper")
    require(wrapper, "get_delta_factors")
    arguments = ["self", "active_adapters"]
    return [Patch(wrapper, "_activate_lora", arguments, _activate_adapters, lambda: True)]
