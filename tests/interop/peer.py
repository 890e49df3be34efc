"""The ranks of the real DeepSpeed and FSDP2, which the tests start with `zeroshard launch`."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn


def network():
    return nn.Sequential(
        nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 11), nn.Tanh(), nn.Linear(11, 3)
    )


def train_with_deepspeed(folder):
    import deepspeed

    model = network()
    model.load_state_dict(load_file(folder / "start.safetensors"))
    model[2].bias.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    config = json.loads((folder / "config.json").read_text())
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, model_parameters=trained, config=config
    )
    batches, rank, record = load_file(folder / "batches.safetensors"), dist.get_rank(), []
    for x, y in zip(batches["x"], batches["y"]):
        loss = nn.functional.mse_loss(engine(x[rank]), y[rank])
        engine.backward(loss)
        applies, rate = engine.is_gradient_accumulation_boundary(), optimizer.param_groups[0]["lr"]
        engine.step()
        if applies:
            record.append([loss.item(), rate, float(engine.get_global_grad_norm())])
    engine.save_checkpoint(folder / "theirs")
    if rank == 0:
        (folder / "record.json").write_text(json.dumps(record))


def load_into_fsdp2(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network())
    state = model.state_dict()
    state["optim.state.0.weight.exp_avg"] = torch.zeros_like(state["0.weight"])
    state["optim.state.0.weight.step"] = torch.zeros(())
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder / "ours/step-20")))
    whole = {name: value.full_tensor() if value.dim() else value for name, value in state.items()}
    if dist.get_rank() == 0:
        save_file(whole, folder / "fsdp2.safetensors")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for folder in sys.argv[2:]:
        {"deepspeed": train_with_deepspeed, "fsdp2": load_into_fsdp2}[sys.argv[1]](Path(folder))
    dist.destroy_process_group()
