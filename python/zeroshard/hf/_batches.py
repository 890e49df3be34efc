"""Gives the ranks of a sequence-parallel group the same batches, and counts their metrics once."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._patches import Call, Patch
from ._host import Host


def prepare_data_loader(call: Call, host: Host) -> Any:
    mesh = host.read_config().mesh()
    if mesh.sequence_size() == 1:
        return call.run()

    def by_group(inner: Call) -> Any:
        # A dispatcher would give every rank another part of rank 0's batch.
        place = {"num_processes": mesh.data_size(), "process_index": mesh.data_rank()}
        return inner.run(**place, dispatch_batches=False)

    home = importlib.import_module("accelerate.accelerator")
    arguments = ["num_processes", "process_index", "dispatch_batches"]
    with Patch(home, "prepare_data_loader", arguments, by_group).in_this_thread():
        return call.run()


def gather_for_metrics(call: Call, host: Host) -> Any:
    mesh, accelerator = host.read_config().mesh(), call["self"]
    if mesh.sequence_size() == 1:
        return call.run()
    if call["use_gather_object"] or not all(map(torch.is_tensor, tree_leaves(call["input_data"]))):
        own = call["input_data"] if mesh.sequence_rank() == 0 else []
        return call.run(input_data=own, use_gather_object=True)

    def of_first_ranks(gathered: torch.Tensor) -> torch.Tensor:
        return gathered.unflatten(0, (mesh.data_size(), mesh.sequence_size(), -1))[:, 0].flatten(
            0, 1
        )

    def gather(inner: Call) -> Any:
        return importlib.import_module("accelerate.utils").recursively_apply(
            of_first_ranks, inner.run()
        )

    with Patch(type(accelerator), "gather", ["tensor"], gather).in_this_thread():
        return call.run()


def count_tokens(call: Call, host: Host) -> None:
    state = call["self"].state
    before = state.num_input_tokens_seen
    call.run()
    added = state.num_input_tokens_seen - before
    state.num_input_tokens_seen = before + added // host.read_config().mesh().sequence_size()


def count_operations(call: Call, host: Host) -> Any:
    return call.run() // host.read_config().mesh().sequence_size()
