"""Makes transformers' `from_pretrained` load only this rank's shards inside a scope."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import threading
from typing import Any

import torch

from . import _C, _loading, _origins, _saving
from ._block import Block
from ._patches import Call, Patch, require


class _Source(threading.local):
    files: _C.MappedFiles | None = None  # None if the tensors come from a dict.
    is_quantized = False  # The config names a format that the library decodes.


_source = _Source()


class _Deferred:
    """Stands in for a tensor in a file, which transformers reads by indexing it."""

    def __init__(self, stored: Any) -> None:
        self._stored = stored

    def __getitem__(self, index: Any) -> torch.Tensor:
        with Block(_C.pause):
            mapped = self._stored[index]
        # A dict that the user gave may differ between ranks, so rank 0's values are sent instead.
        return _source.files.read_later(mapped) if _source.files else mapped


def _read(call: Call) -> Any:
    """The pool's threads are outside the scope, so the pool is not used."""
    return call.run(thread_pool=None, tensor=_Deferred(call["tensor"]), device=None)


def _is_decoded(settings: Any) -> bool:
    """Whether the library has the format that a `quantization_config` names."""
    values = settings.to_dict() if hasattr(settings, "to_dict") else settings
    return _C.names_decoded_format(json.dumps({"quantization_config": values}, default=str))


def _choose_quantizer(call: Call) -> Any:
    """The library decodes quantized files itself, so transformers is shown a plain model."""
    config, wanted = call["config"], call["quantization_config"]
    homes = (config, config.get_text_config(decoder=True))
    _source.is_quantized = any(_is_decoded(vars(each).get("quantization_config")) for each in homes)
    if not _source.is_quantized:
        return call.run()
    for home in homes:
        vars(home).pop("quantization_config", None)
    return call.run(quantization_config=None if _is_decoded(wanted) else wanted)


def _assign(call: Call, **changes: Any) -> Any:
    reads_files = changes.get("state_dict", call["state_dict"]) is None
    _source.files = _C.MappedFiles(call["checkpoint_files"] or []) if reads_files else None
    try:
        with _loading.assigning():
            return call.run(**changes)
    finally:
        _source.files = None


def _load(call: Call) -> Any:
    settings, files = call["load_config"], call["checkpoint_files"]
    _loading.refuse_quantizer(settings.hf_quantizer)
    if call["expected_keys"] is not None:
        # `load_adapter` fills a model that is sharded already, and makes up a device_map for it.
        report = _assign(call, load_config=dataclasses.replace(settings, device_map=None))
        _loading.declare_all(call["model"])
        _loading.finish(call["model"])
        return report
    _loading.refuse_placement(settings.device_map, settings.device_mesh)
    from_files = call["state_dict"] is None and files
    if from_files:
        _origins.note_files(call["model"], files)
    if from_files and (_source.is_quantized or _C.holds_codes(files)):
        folder = os.path.dirname(os.path.abspath(files[0]))
        return _assign(call, state_dict=dict(_C.read_quantized_later(folder)))
    return _assign(call)


def _fill_gaps(call: Call) -> None:
    """transformers makes the tensors that the files lack in the order of a set of strings."""
    with _loading.assigning():
        call.run()
    _loading.declare_all(call["self"])


def _finish(call: Call) -> Any:
    model = call["model"]
    tied = require(model, "all_tied_weights_keys")
    missing = (each for name, each in model.named_parameters() if each.is_meta and name not in tied)
    is_small = _loading.draws_whole(sum(each.numel() for each in missing))
    with Block(_C.pause) if is_small else contextlib.nullcontext():
        report = call.run()
    _loading.declare_all(model)
    _loading.finish(model)
    return report


def _generate(call: Call) -> Any:
    if all(_C.info(each) is None for each in call["self"].parameters()):
        return call.run()
    # A rank that has finished serves the others, so it need not run the model until they have too.
    with Block(_C.keep_weights):
        return call.run(synced_gpus=False)


def patches() -> list[Patch]:
    modeling = importlib.import_module("transformers.modeling_utils")
    loader = require(modeling, "convert_and_load_state_dict_in_model").__module__
    models = require(modeling, "PreTrainedModel")
    require(models, "_keep_in_fp32_modules")
    require(models, "_keep_in_fp32_modules_strict")
    generation = require(importlib.import_module("transformers.generation"), "GenerationMixin")
    fields = ("hf_quantizer", "device_map", "device_mesh")
    require(modeling, "LoadStateDictConfig", fields)
    loaded = ("model", "state_dict", "checkpoint_files", "load_config", "expected_keys")
    read = ("thread_pool", "tensor", "device")
    return [
        Patch(importlib.import_module(loader), "spawn_materialize", read, _read),
        Patch(modeling, "get_hf_quantizer", ["config", "quantization_config"], _choose_quantizer),
        Patch(models, "_load_pretrained_model", loaded, _load),
        Patch(models, "_move_missing_keys_from_meta_to_device", ["self"], _fill_gaps),
        Patch(models, "_finalize_model_loading", ["model"], _finish),
        Patch(generation, "generate", ["self", "synced_gpus"], _generate, applies=lambda: True),
        _saving.patch_of(models),
    ]
