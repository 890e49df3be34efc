"""Whole fp32 weights from a checkpoint of zeroshard's or DeepSpeed's. No call is collective."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from zeroshard._checkpoints import consolidate
from zeroshard._config import StrPath
from zeroshard._error import Error
from zeroshard.deepspeed._checkpoints import frozen_names

_Module = TypeVar("_Module", bound=nn.Module)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: StrPath,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    """Returns the weights and buffers, on the CPU.

    They pass through a temporary file. With `lazy_mode`, they are read from it only when used.
    """
    name = "" if tag is None else str(tag)
    with tempfile.TemporaryDirectory() as scratch:
        consolidate(checkpoint_dir, Path(scratch, "whole.pt"), tag=name, merge=False)
        state = torch.load(Path(scratch, "whole.pt"), weights_only=True, mmap=lazy_mode)
    left_out = frozen_names(checkpoint_dir, name, only_if_excluded=not exclude_frozen_parameters)
    return {key: each for key, each in state.items() if key not in left_out}


def load_state_dict_from_zero_checkpoint(
    model: _Module, checkpoint_dir: StrPath, tag: object = None
) -> _Module:
    """Gives the model those weights, and returns it. An ordinary model moves to the CPU."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, lazy_mode=True)
    if not any(hasattr(each, "ds_id") for each in model.parameters()):
        model.cpu()
    if len(model.load_state_dict(state, strict=False).unexpected_keys) == len(state):
        raise Error(
            f"{checkpoint_dir} has none of this model's tensors. Give the model that it has."
        )
    return model


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    if path.suffix == ".bin":
        torch.save(tensors, path)
        return
    import safetensors.torch

    # The format cannot tie tensors.
    own = {name: each.clone() for name, each in tensors.items()}
    safetensors.torch.save_file(own, path, {"format": "pt"})


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: StrPath,
    output_dir: StrPath,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes pytorch_model.bin or model.safetensors, or numbered files with an index."""
    import huggingface_hub

    state = get_fp32_state_dict_from_zero_checkpoint(
        checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode=True
    )
    stem, ending = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    split: Any = huggingface_hub.split_torch_state_dict_into_shards(
        state,
        filename_pattern=f"{stem}{{suffix}}.{ending}",
        max_shard_size=max_shard_size or 1 << 62,
    )
    folder = Path(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    written = {folder / name for name in split.filename_to_tensors}
    for name, keys in split.filename_to_tensors.items():
        _write({key: state[key] for key in keys}, folder / name)
    index = folder / f"{stem}.{ending}.index.json"
    if split.is_sharded:
        index.write_text(
            json.dumps({"metadata": split.metadata, "weight_map": split.tensor_to_filename})
        )
        written.add(index)
    # A loader would prefer an earlier conversion's files to these.
    for old, end in (("model", "safetensors"), ("pytorch_model", "bin")):
        for pattern in (f"{old}.{end}", f"{old}.{end}.index.json", f"{old}-?????-of-?????.{end}"):
            for path in set(folder.glob(pattern)) - written:
                path.unlink()
