"""Divides the sequences of a transformers decoder among the ranks, from its first block to its end.

The decoder makes its embeddings, masks and rotary tables for whole sequences, as it always does. So
padding, packed documents and sliding windows mean what they mean without the division.
"""

from __future__ import annotations

import dataclasses
import inspect
import re
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .. import _C, _names, _stock
from . import _attention, _caches
from ._attention import Division, refuse
from ._modules import (
    argument_names,
    by_name,
    has_users_hooks,
    is_block,
    is_new,
    name_of,
    settings_of,
    transformers_in,
)

# Layers of these classes carry something along the sequence, outside attention.
_ACROSS_TOKENS = re.compile(
    "Mamba|Delta|Linear\\w*Attention|Lightning|Recurrent|Rwkv|LSTM|GRU|SSM|Mixer|Conv1d|Compressor"
)
# For each argument of a block that has the positions, the dimension that has them.
_CUT = {"position_embeddings": -2, "position_ids": -1, "cache_position": 0, "per_layer_input": 1}
_KEY = "sequence_parallel_size"


@dataclasses.dataclass
class _Pass:
    tokens: Tensor | None  # What the ranks compare, or None if the pass must stay whole.
    division: Division | None = None
    batch: int = 0
    length: int = 0
    part: int = 0

    def join(self, output: Tensor) -> Tensor:
        if self.division is None or self.part == self.length:
            return output
        if output.dim() >= 3 and output.shape[:2] == (self.batch, self.part):
            return self.division.split.join(output, 1)
        if output.dim() == 2 and len(output) == self.batch * self.part:  # A router's logits.
            return self.division.split.join(output.unflatten(0, (self.batch, -1)), 1).flatten(0, 1)
        return output

    def complete_gradient(self, gradient: Tensor) -> Tensor:
        """Inside the decoder, an input's gradient is right only as the mean over the group."""
        if self.division is None:
            return gradient
        return self.division.split.sum(gradient) / self.division.split.size()


class _State(threading.local):
    running: _Pass | None = None
    has_divided = False


_state = _State()


def has_divided() -> bool:
    """Whether this thread's latest pass through a decoder has divided its sequences."""
    return _state.has_divided


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(decoder: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    _state.has_divided = False
    if settings_of(decoder).parallel_size == 1:
        return None
    given = by_name(decoder, arguments, options)
    tokens, embedded = given.get("input_ids"), given.get("inputs_embeds")
    if tokens is None and embedded is not None:
        tokens = embedded[..., :4] > 0
    inside = (each for block in _blocks_of(decoder) for each in block.modules())
    wants_whole = (
        _caches.is_among(given) or given.get("output_attentions") or has_users_hooks(inside, _KEY)
    )
    running = _state.running = _Pass(None if wants_whole else tokens)
    if embedded is None or not (embedded.requires_grad and torch.is_grad_enabled()):
        return None
    alias = embedded.view_as(embedded)
    alias.register_hook(running.complete_gradient)
    return tree_map_only(Tensor, lambda x: alias if x is embedded else x, (arguments, options))


def _decide(running: _Pass, block: nn.Module, hidden: Tensor, given: dict[str, Any]) -> None:
    tokens, running.tokens = running.tokens, None
    # Outside training, the caller may go on from the cache that the decoder returns.
    if tokens is None or (
        _caches.is_among(given) and not (block.training and torch.is_grad_enabled())
    ):
        return
    if hidden.dim() < 3 or hidden.shape[:2] != tokens.shape[:2]:
        raise refuse(block, f"takes hidden states of the shape {list(hidden.shape)}")
    running.batch, running.length = hidden.shape[:2]
    split = _C.SequenceSplit(next(block.parameters()), running.length, [tokens])
    if split.size() > 1:
        running.division = Division(split, given.get("position_ids"))
        running.part = -(-running.length // split.size())
        _state.has_divided = True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _cut(block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    running = _state.running
    if running is None:
        return None
    names = argument_names(block)
    given = by_name(block, arguments, options)
    _decide(running, block, given[names[0]], given)
    if running.division is None:
        return None
    split = running.division.split

    def own(name: str, value: Any) -> Any:
        if name == names[0]:
            return split.cut(value, 1, None) if value.shape[1] != running.part else value
        if name in _CUT:
            return tree_map_only(Tensor, lambda each: split.cut(each, _CUT[name], None), value)
        if isinstance(value, Tensor) and name in names and name != "attention_mask":
            raise refuse(block, f"takes the tensor `{name}`, which zeroshard cannot divide")
        return None if name in _caches.NAMES else value

    _attention.state.expects_division = True
    keywords = {name: own(name, each) for name, each in options.items()}
    return tuple(map(own, names, arguments)), keywords | {_attention.KEYWORD: running.division}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _join_after_norm(_: nn.Module, arguments: object, output: Any) -> Any:
    running = _state.running
    return tree_map_only(Tensor, running.join, output) if running else None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(
    decoder: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any = None
) -> Any:
    running, _state.running, _attention.state.expects_division = _state.running, None, False
    if running is None or running.division is None or output is None:
        return None
    joined = tree_map_only(Tensor, running.join, output)
    _caches.mark_dropped(decoder, by_name(decoder, arguments, options), joined, _KEY)
    return joined


def _blocks_of(decoder: nn.Module) -> list[nn.Module]:
    lists = (each for each in decoder.children() if isinstance(each, nn.ModuleList))
    return [_names.unwrapped(block) for each in lists for block in each if is_block(block)]


def _problem_of(decoder: nn.Module) -> str | None:
    for name, module in decoder.named_modules():
        kind = type(module).__name__
        if name and _ACROSS_TOKENS.search(kind) and list(module.parameters()):
            return (
                f"has the layer {name}, a {kind}, which runs along the sequence outside attention"
            )
        if kind.endswith("Indexer") or hasattr(module, "prepare_dynamic_mask"):
            return f"has the layer {name}, a {kind}, which chooses what each token attends to"
        if getattr(module, "attn_temperature_tuning", False):
            return f"scales the queries of {name} by their place in its input"
    for block in _blocks_of(decoder):
        kind = type(block).__name__
        if not any(map(_attention.uses_registry, block.modules())):
            return f"has a {kind}, which does not use transformers' attention functions"
        if inspect.getfullargspec(inspect.unwrap(type(block).forward)).varkw is None:
            return f"has a {kind}, which takes no keyword arguments for attention"
    return (
        None
        if _blocks_of(decoder)
        else "does not keep its blocks in a list of its own, as decoders do"
    )


def prepare(model: nn.Module) -> str | None:
    """Returns the problem, if there is one."""
    models = transformers_in(model)
    if not models:
        return f"{name_of(model)} is no model of transformers, whose attention could be replaced"
    for each in models:
        decoder = _names.unwrapped(each.get_decoder())
        if each.config.is_encoder_decoder or not _stock.is_transformer(decoder):
            return f"{name_of(each)} is not a decoder alone"
        if problem := _problem_of(decoder):
            return f"{name_of(each)} {problem}"
        if not is_new(decoder, "division"):
            continue
        decoder.register_forward_pre_hook(_begin, with_kwargs=True)
        decoder.register_forward_hook(_end, with_kwargs=True, always_call=True, prepend=True)
        for norm in (child for child in decoder.children() if "Norm" in type(child).__name__):
            norm.register_forward_hook(_join_after_norm, prepend=True)
        for block in _blocks_of(decoder):
            block.register_forward_pre_hook(_cut, with_kwargs=True)
            for module in filter(_attention.uses_registry, block.modules()):
                _attention.prepare(module)
    return None
