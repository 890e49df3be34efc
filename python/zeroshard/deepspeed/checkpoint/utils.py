"""`deepspeed.checkpoint.utils`."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies the tensors in nested lists, tuples and dicts, each whole and into its own memory."""
    return tree_map_only(torch.Tensor, lambda each: each.detach().to(device, copy=True), item)
