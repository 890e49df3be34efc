"""Works out how a model's loader makes its weights from the tensors in its files."""

from __future__ import annotations

import copy
import importlib
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import _C, _stock, _twin
from ._block import Block
from ._error import Error
from ._formulas import Conversions
from ._patches import Patch, require
from ._symbolic import Source, Symbolic, sources_of


def note_files(model: Any, files: list[Any]) -> None:
    """The model's name says neither the revision, the cache nor the variant of its files."""
    first = Path(files[0]).absolute()
    indexes = sorted(first.parent.glob("*.index*.json"))
    listing = (each for each in indexes if json.dumps(first.name).encode() in each.read_bytes())
    model._zeroshard_weights = str(next(listing, first))


def _weights_of(model: Any) -> Path | None:
    """The file, index or folder that the model was loaded from, if that is known and is there."""
    if noted := vars(model).get("_zeroshard_weights"):
        return Path(noted) if Path(noted).exists() else None
    name = str(getattr(model.config, "_name_or_path", None) or "")
    if not name or Path(name).is_dir():
        return Path(name).absolute() if name else None
    try:
        found = importlib.import_module("huggingface_hub").try_to_load_from_cache(
            name, "config.json"
        )
    except ValueError:  # The name is that of a folder that has been deleted.
        return None
    return Path(found).parent if isinstance(found, str) else None


def folder_of(model: Any) -> Path | None:
    weights = _weights_of(model)
    return weights if weights is None or weights.is_dir() else weights.parent


def _run_loader(twin: Any, stored: dict[str, Symbolic], as_loaded: bool) -> None:
    modeling = importlib.import_module("transformers.modeling_utils")
    load = require(modeling, "convert_and_load_state_dict_in_model", ["load_config"])
    mapping = vars(twin).get("_weight_conversions") if as_loaded else None
    if mapping is None:
        mapping = require(modeling, "get_model_conversion_mapping")(twin)
    settings = modeling.LoadStateDictConfig(weight_mapping=copy.deepcopy(mapping))
    quiet = Patch(importlib.import_module(load.__module__), "tqdm", [], lambda call: call.first)
    with quiet.in_this_thread():
        load(twin, stored, load_config=settings)


def _load(twin: Any, listed: str, *, as_loaded: bool) -> list[dict[str, Any]]:
    """Returns the conversions, under the names of the model that the twin stands for."""
    stored = {}
    for entry in json.loads(listed):
        dtype = _C.dtype_named(entry["dtype"], entry["name"])
        if not entry["name"].endswith("_extra_state"):
            stored[entry["name"]] = Symbolic.of(
                Source(entry["formula"], dtype), entry["shape"], dtype
            )

    def tensors() -> dict[str, torch.Tensor]:
        named = (twin.named_parameters, twin.named_buffers)
        return {name: each for some in named for name, each in some(remove_duplicate=False)}

    before = tensors()
    if _stock.is_transformer(twin):
        _run_loader(twin, stored, as_loaded)
    after = tensors() if _stock.is_transformer(twin) else stored
    conversions = Conversions()
    described = [
        conversions.describe(next(sources_of(old.now())).name if as_loaded else name, new)
        for name, old in before.items()
        if isinstance(old, Symbolic) and (new := after.get(name, old)) is not old
        if new.shape == old.shape
    ]
    return [each for each in described if '"op": "call"' not in json.dumps(each["formula"])]


def convert(model: nn.Module, stored: str) -> str:
    """For `load_weights`, which gives and takes JSON."""
    with Block(_C.pause), torch.no_grad():
        twin = _twin.twin_of(model)
        return json.dumps(
            [] if _stock.has_peft_adapters(twin) else _load(twin, stored, as_loaded=False)
        )


def find(base: nn.Module) -> dict[str, Any] | None:
    """The source and the conversions for the twin of a pretrained model, if it has a source."""
    weights = _weights_of(base)
    if weights is not None and weights.is_dir() and not _stock.is_transformer(base):
        weights = next(weights.glob("diffusion_pytorch_model.safetensors*"), None)
    try:
        listed = weights and _C.describe_weights(weights)
    except Error:
        return None
    if not listed:
        return None
    return {"source": str(weights), "tensors": _load(base, listed, as_loaded=True)}


def describe(model: nn.Module) -> str:
    """The origins of the weights of every pretrained model inside `model`, as JSON."""
    if not _stock.pretrained_in(model):
        return "[]"
    with Block(_C.pause), torch.no_grad():
        try:
            bases = _stock.pretrained_in(_twin.without_adapters(_twin.twin_of(model)))
            return json.dumps([found for base in bases if (found := find(base))])
        except Exception as error:  # A larger checkpoint is better than none.
            message = f"zeroshard cannot find the base's files ({error!r}), and saves it too."
            warnings.warn(message, stacklevel=2)
            return "[]"
