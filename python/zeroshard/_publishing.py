"""Finds out what a model's own `save_pretrained` would write, by running it on the model's twin.

The configs and other small files are really written, into a scratch folder. The files of weights
are only noted, for the C++ library to write.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import _C, _names, _origins, _stock, _tokenizers, _twin
from ._block import Block
from ._formulas import Conversions
from ._patches import Call, Patch
from ._symbolic import Symbolic, SymbolicZeros, sources_of

# By each file's path: its tensors and its metadata.
_Weights = dict[Path, tuple[dict[str, torch.Tensor], dict[str, str]]]


@contextlib.contextmanager
def _noting_weights(weights: _Weights) -> Iterator[None]:
    def note_safetensors(call: Call) -> None:
        weights[Path(call["filename"])] = (dict(call.first), call["metadata"] or {})

    def note_pickle(call: Call) -> None:
        state = call["obj"]
        if isinstance(state, dict) and any(isinstance(each, Symbolic) for each in state.values()):
            weights[Path(call["f"])] = (dict(state), {})
        else:
            call.run()

    safetensors = importlib.import_module("safetensors.torch")
    patches = [
        Patch(safetensors, "_flatten_as_ptr", ["tensors"], lambda call: call["tensors"]),
        Patch(safetensors, "serialize_file", ["filename", "metadata"], note_safetensors),
        Patch(torch, "save", ["obj", "f"], note_pickle),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch.in_this_thread())
        yield


def _whole_state(twin: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """A tied weight is kept once, and its other names go into the metadata."""
    tensors: dict[str, torch.Tensor] = {}
    first_names: dict[int, str] = {}
    metadata = {"format": "pt"}
    for name, tensor in twin.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if first_names.setdefault(id(tensor), name) == name:
            tensors[name] = tensor
        else:
            metadata[name] = first_names[id(tensor)]
    return tensors, metadata


def _cast(twin: nn.Module, dtype: torch.dtype) -> None:
    pinned = _names.kept_in_fp32(twin, dtype)
    for name, tensor in _names.parameters(twin) + _names.buffers(twin, saved=True):
        if tensor.is_floating_point() and name not in pinned:
            tensor.data = tensor.to(dtype)


def what_the_base_lacks(model: nn.Module, saved: dict[str, Any]) -> dict[str, Symbolic]:
    """What must be added to the tensors that PEFT has `saved` from a twin, by their keys.

    PEFT leaves out a new head, and any trained or changed weight that its config does not name.
    """
    views = (each.now() for each in saved.values() if isinstance(each, Symbolic))
    covered = {source.name for view in views for source in sources_of(view)}
    changed = {name for name, each in _names.parameters(model) if _C.differs_from_base(each)}
    prefix = "" if _stock.is_peft_model(model) else "base_model.model."
    lacking = {}
    for base in _stock.pretrained_in(_twin.without_adapters(_twin.twin_of(model)))[:1]:
        own = {each.now().node.name: each for each in base.parameters()}
        origin = _origins.find(base)
        stored = {each["name"] for each in origin["tensors"]} - changed if origin else set(own)
        unsaved = tuple(getattr(base, "_keys_to_ignore_on_save", None) or ())
        for name, tensor in own.items():
            is_covered = name in covered or ".original_module." in name or name.endswith(unsaved)
            if not is_covered and (tensor.requires_grad or name not in stored):
                lacking[prefix + name] = tensor
    return lacking


@dataclass(frozen=True)
class Publisher:
    """What the C++ library calls to learn a model's folder.

    Attributes:
        save: Saves the twin into a folder. The default is the twin's own `save_pretrained`.
        add_files: Writes further small files into a folder.
        dtype: The dtype of a whole model's weights.
        inherits_tokenizer: Whether the folder gets the tokenizer that the model came with.
        with_own_adapters: Whether unmerged adapters of `add_lora` count among the model's tensors.
        output: The folder whose model card PEFT should update.
    """

    model: nn.Module
    save: Callable[[Any, Path], object] | None = None
    add_files: Callable[[Path], object] | None = None
    dtype: torch.dtype | None = None
    inherits_tokenizer: bool = True
    with_own_adapters: bool = False
    output: Path | None = None

    def __call__(self, scratch: str, merged: bool) -> _C.Published | None:
        if (
            merged
            and _stock.is_peft_model(self.model)
            and self.model.active_peft_config.is_prompt_learning
        ):
            return None
        with (
            tempfile.TemporaryDirectory(prefix=".zeroshard-", dir=scratch or None) as name,
            Block(_C.pause),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            folder = Path(name, "model")
            folder.mkdir()
            weights = self._save_twin(folder, merged)
            if self.add_files:
                self.add_files(folder)
            files = {
                os.path.relpath(each, folder): each.read_bytes()
                for each in folder.rglob("*")
                if each.is_file()
            }
            tokenizer = None
            for base in _stock.pretrained_in(self.model)[: self.inherits_tokenizer]:
                tokenizer = _tokenizers.inherited_by(base, Path(name, "tokenizer"))
            conversions = Conversions()
            described = [
                {
                    "name": os.path.relpath(path, folder),
                    "metadata": metadata,
                    "tensors": [conversions.describe(*each) for each in tensors.items()],
                }
                for path, (tensors, metadata) in weights.items()
            ]
        return _C.Published(json.dumps(described), files, tokenizer, conversions.compute)

    def _save_twin(self, folder: Path, merged: bool) -> _Weights:
        twin = _twin.twin_of(self.model, with_own_adapters=self.with_own_adapters and not merged)
        has_adapters = _stock.has_peft_adapters(twin)
        if has_adapters and merged:
            with SymbolicZeros():
                twin, has_adapters = _twin.merged(twin), False
        if self.dtype is not None and not has_adapters:
            _cast(twin, self.dtype)
        if not _stock.saves_itself(twin):
            return {folder / "model.safetensors": _whole_state(twin)}
        if has_adapters and self.output and (card := self.output / "README.md").is_file():
            (folder / card.name).write_bytes(card.read_bytes())
        if _stock.is_transformer(twin):
            # The first rank of the model's mesh need not be rank 0 of torch.distributed.
            twin.should_save_on_this_rank = lambda *_: True
        weights: _Weights = {}
        with _noting_weights(weights):
            self.save(twin, folder) if self.save else twin.save_pretrained(str(folder))
        if any(folder.glob("**/adapter_config.json")):
            for tensors, _ in weights.values():
                tensors |= what_the_base_lacks(self.model, tensors)
        return weights
