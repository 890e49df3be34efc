"""Makes the `save_pretrained` of transformers, PEFT and diffusers work on a sharded model."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import _C, _lone_calls, _names, _stock, _twin
from ._block import Block
from ._config import StrPath
from ._error import Error
from ._job import enter_library
from ._model import view_of
from ._patches import Call, Patch, require
from ._publishing import Publisher, what_the_base_lacks
from ._symbolic import Source, Symbolic

_CALL = "model.save_pretrained, which every rank must call"
_REMEDY = (
    "The weights are sharded, so remove any check of the rank around that call: only rank 0 "
    "writes. If the other ranks are only slow, call zeroshard.hf.save_pretrained instead."
)


def save_folder(publisher: Publisher, folder: StrPath, *, merge: bool = False) -> None:
    """Collective if the model is sharded."""
    if not os.fspath(folder):
        raise Error('the folder to save into has an empty name. For this one, give ".".')
    options = _C.ConsolidateOptions("", None, False, None, None, merge, "", False)
    # The slash makes it a folder, even under a name such as "model.pt".
    _C.save_weights(view_of(publisher.model, publisher), os.path.join(folder, ""), "", options)


def _is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and _C.prepare_access(tensor) == _C.Access.SHARDED


def _needs_all_ranks(model: nn.Module, state: dict[str, Any] | None) -> bool:
    if state is not None:
        return any(map(_is_sharded, state.values()))
    parameters = list(model.parameters())
    if not any(map(_C.is_intercepted, parameters)):
        return False
    guarded = [each for each in parameters if _C.is_guarded(each)]
    # A program may gather only the adapters, and then save them on one rank.
    if guarded and _stock.has_peft_adapters(model):
        parameters = [each for each in parameters if each.requires_grad]
    # A single rank keeps its weights whole, but its masters are more precise.
    return any(map(_is_sharded, parameters)) or (not guarded and _C.world_size() == 1)


def _symbolic_state(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Replaces the model's own weights in a state dict that the program has given."""
    known = {}
    for name, parameter in reversed(_names.parameters(model)):
        if info := _C.info(parameter):
            dtype = _C.saved_dtype(parameter)
            known[info.id] = Symbolic.of(Source(name, dtype), parameter.shape, dtype)

    def replace(name: str, tensor: Any) -> Any:
        info = _C.info(tensor) if isinstance(tensor, torch.Tensor) else None
        if info is None:
            return tensor
        if info.id not in known:
            raise Error(f"the state_dict's {name} is another model's shard. Give a clone of it.")
        return known[info.id].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return {name: replace(name, tensor) for name, tensor in state.items()}


def _save_whole_adapters(call: Call) -> Any:
    """Not collective. The stock save, with those weights that the base lacks and that are whole."""
    model, peft = call["self"], importlib.import_module("peft")
    with Block(_C.pause), torch.no_grad():
        saved = peft.get_peft_model_state_dict(
            _twin.twin_of(model), adapter_name=model.active_adapter
        )
        lacking = {key: model.get_parameter(key) for key in what_the_base_lacks(model, saved)}
        added = {key: each.clone() for key, each in lacking.items() if not _is_sharded(each)}
    safetensors = importlib.import_module("safetensors.torch")

    def add(inner: Call) -> Any:
        return inner.run(tensors=added | inner["tensors"])

    with Patch(safetensors, "_flatten_as_ptr", ["tensors"], add).in_this_thread():
        return call.run()


def _save_alone(call: Call) -> Any:
    """Not collective. The stock save, of whole copies in this rank's host memory."""
    model, given = call["self"], call.get("state_dict")
    if not call["is_main_process"]:
        return None
    state = model.state_dict() if given is None else given
    # PEFT picks a few tensors, which safetensors then copies.
    if not _stock.has_peft_adapters(model):
        state = _lone_calls.whole_copies(state)
    if given is not None:
        return call.run(state_dict=state)
    with _lone_calls.showing(model, state):
        return call.run()


def _save_pretrained(call: Call) -> Any:
    model, state = call["self"], call.get("state_dict")
    if not _needs_all_ranks(model, state):
        is_managed = state is None and any(map(_C.is_intercepted, model.parameters()))
        return (
            _save_whole_adapters(call) if is_managed and _stock.is_peft_model(model) else call.run()
        )
    if not _lone_calls.all_came("save_pretrained"):
        return _save_alone(call)
    if call.get("push_to_hub"):
        raise Error(
            "save_pretrained cannot push a sharded model. Save it without push_to_hub, and then "
            "call huggingface_hub.upload_folder on rank 0."
        )

    def save(twin: nn.Module, scratch: Path) -> None:
        if state is not None:
            call.set("state_dict", _symbolic_state(model, state))
        call.run(self=twin, save_directory=str(scratch), is_main_process=True)

    enter_library()
    _C.meet(view_of(model), _CALL, _REMEDY)
    folder = call["save_directory"]
    publisher = Publisher(model, save, inherits_tokenizer=False, output=Path(folder))
    return save_folder(publisher, folder)


def patch_of(models: type) -> Patch:
    arguments = ["self", "save_directory", "is_main_process"]
    return Patch(models, "save_pretrained", arguments, _save_pretrained, lambda: True)


def peft_patches() -> list[Patch]:
    peft = importlib.import_module("peft")
    return [patch_of(require(peft, "PeftModel"))]
