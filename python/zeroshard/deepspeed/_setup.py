"""Starting a job, and refusing what the layer lacks."""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist

from zeroshard._error import Error
from zeroshard._job import device, world_size

_REMEDY = "docs/migrating.md lists what it has, and zeroshard's own calls."


class _MissingName(Error, AttributeError):
    """`hasattr` needs an AttributeError."""


def missing_name(name: str) -> Error:
    return _MissingName(f"zeroshard.deepspeed does not support {name}. {_REMEDY}")


def refuse(call: str, **given: Any) -> None:
    """Raises for the first argument that is neither None nor False."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise Error(f"zeroshard.deepspeed does not support `{name}` in {call}. {_REMEDY}")


def init_distributed(dist_backend: str | None = None, **options: Any) -> None:
    """Starts torch.distributed, as DeepSpeed does, for the script's own collectives."""
    hints = ("auto_mpi_discovery", "verbose", "dist_init_required", "distributed_port")
    passed = {
        key: options.pop(key)
        for key in ("timeout", "init_method", "rank", "world_size")
        if key in options
    }
    refuse("init_distributed", **{key: options[key] for key in options.keys() - set(hints)})
    if dist.is_initialized():
        return
    if "RANK" not in os.environ and "init_method" not in passed:
        if world_size() > 1:
            raise Error("torch.distributed needs RANK. Start with `zeroshard launch` or torchrun.")
        passed.update(store=dist.HashStore(), rank=0, world_size=1)
    dist.init_process_group(dist_backend, **passed)
    if device().type == "cuda":
        torch.cuda.set_device(device())


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize` reads from `args`."""
    parser.add_argument("--deepspeed", action="store_true", help="has no effect")
    parser.add_argument("--deepspeed_config", help="the JSON config file")
    return parser
