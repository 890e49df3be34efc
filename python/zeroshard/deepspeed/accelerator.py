"""`deepspeed.accelerator`."""

from __future__ import annotations

import os
from typing import Any

import torch

from zeroshard.deepspeed._setup import missing_name

__all__ = ["get_accelerator"]


class _Accelerator:
    """Its methods are not collective. Other names are those of `torch.cuda` or `torch.cpu`."""

    @property
    def _name(self) -> str:
        # Asking the library would fix the job before the script has set its variables.
        is_cpu = os.environ.get("ZEROSHARD_DEVICE", "").lower() == "cpu"
        return "cpu" if is_cpu or not torch.cuda.is_available() else "cuda"

    def device_name(self, device_index: int | None = None) -> str:
        return self._name if self._name == "cpu" or device_index is None else f"cuda:{device_index}"

    def current_device(self) -> int:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return local_rank if self._name == "cpu" else int(torch.cuda.current_device())

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "gloo" if self._name == "cpu" else "nccl"

    def is_bf16_supported(self) -> bool:
        return self._name == "cpu" or bool(torch.cuda.is_bf16_supported())

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(module := torch.get_device_module(self._name), name):
            raise missing_name(f"the accelerator's {name} on {self._name}")
        return getattr(module, name)


def get_accelerator() -> _Accelerator:
    """Returns an object that describes the CPU or the GPU."""
    return _Accelerator()
