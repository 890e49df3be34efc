"""Recognizes the models of transformers, diffusers and PEFT, and imports none of those."""

from __future__ import annotations

import sys

from torch import nn

from . import _names


def is_instance(module: nn.Module, home: str, kind: str) -> bool:
    return isinstance(_names.unwrapped(module), getattr(sys.modules.get(home), kind, ()))


def is_transformer(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_pretrained(module: nn.Module) -> bool:
    """Whether the module has a `from_pretrained` that loads all of its weights."""
    is_diffuser = is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")
    return is_diffuser or is_transformer(module)


def is_peft_model(module: nn.Module) -> bool:
    return is_instance(module, "peft.peft_model", "PeftModel")


def is_peft_layer(module: nn.Module) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def saves_itself(module: nn.Module) -> bool:
    return is_pretrained(module) or is_peft_model(module)


def has_peft_adapters(model: nn.Module) -> bool:
    return "peft" in sys.modules and any(
        is_peft_model(each) or is_peft_layer(each) for each in model.modules()
    )


def pretrained_in(module: nn.Module) -> list[nn.Module]:
    """The outermost models of transformers and diffusers."""
    if is_pretrained(module):
        return [_names.unwrapped(module)]
    return [found for child in module.children() for found in pretrained_in(child)]
