"""Makes diffusers' `from_pretrained` load only this rank's shards inside a scope."""

from __future__ import annotations

import importlib
import os
from typing import Any

import torch

from . import _C, _loading, _origins, _saving
from ._block import Block
from ._patches import Call, Patch, require


def _defer(state: dict[str, Any], files: list[str]) -> None:
    mapped = _C.MappedFiles(files)
    for name, values in state.items():
        if isinstance(values, torch.Tensor):
            state[name] = mapped.read_later(values)


def _read_file(call: Call) -> Any:
    with Block(_C.pause):
        state = call.run()
    if isinstance(call["checkpoint_file"], (str, os.PathLike)) and isinstance(state, dict):
        _defer(state, [os.fspath(call["checkpoint_file"])])
    return state


def _load(call: Call) -> Any:
    _loading.refuse_quantizer(call["hf_quantizer"])
    _loading.refuse_placement(call["device_map"])
    # With no dtype, the loader casts the values to that of the empty parameter, which a 16-bit
    # scope has narrowed. Masters and the modules that are pinned to fp32 need them unrounded.
    for parameter in call["model"].parameters() if call["dtype"] is None else ():
        if parameter.is_meta and parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()
    # A model in one file has been mapped already. Several files are read one by one from here.
    if call["state_dict"] is not None:
        _defer(call["state_dict"], call["resolved_model_file"])
    with _loading.assigning():
        # The threads that would load in parallel are outside the scope.
        result = call.run(is_parallel_loading_enabled=False)
    if files := [
        each for each in call["resolved_model_file"] if isinstance(each, (str, os.PathLike))
    ]:
        _origins.note_files(call["model"], files)
    _loading.declare_all(call["model"])
    _loading.finish(call["model"])
    return result


def patches() -> list[Patch]:
    models = require(importlib.import_module("diffusers.models.modeling_utils"), "ModelMixin")
    require(models, "_keep_in_fp32_modules")
    loader = importlib.import_module("diffusers.models.model_loading_utils")
    loaded = ["model", "state_dict", "resolved_model_file", "hf_quantizer", "device_map", "dtype"]
    return [
        Patch(loader, "load_state_dict", ["checkpoint_file"], _read_file),
        Patch(models, "_load_pretrained_model", [*loaded, "is_parallel_loading_enabled"], _load),
        _saving.patch_of(models),
    ]
