"""A DeepSpeed script. The test runs it as it is, and with its one import changed."""

import argparse
import json

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("folder")
args = parser.parse_args()
deepspeed.init_distributed("gloo")


def start(seed):
    with deepspeed.zero.Init(config_dict_or_path=args.deepspeed_config):
        model = nn.Sequential(nn.Linear(5, 13), nn.Tanh(), nn.Linear(13, 3))
    assert len({parameter.ds_id for parameter in model.parameters()}) == 4
    draw = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            if dist.get_rank() == 0:
                parameter.data.copy_(torch.randn(parameter.shape, generator=draw))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    return deepspeed.initialize(args, model, optimizer, lr_scheduler=scheduler)[0]


def train(engine, steps):
    for step in steps:
        draw = torch.Generator().manual_seed(10 * step + dist.get_rank())
        loss = engine(torch.randn(2, 5, generator=draw)).square().mean()
        engine.backward(loss)
        engine.step()
        yield loss.item()


engine = start(0)
losses = list(train(engine, range(6)))
engine.save_checkpoint(args.folder, client_state={"position": 6})
engine = start(1)
position = engine.load_checkpoint(args.folder)[1]["position"]
losses += train(engine, range(position, 12))
if dist.get_rank() == 0:
    print("RESULT", json.dumps([*losses, engine.global_steps]))
dist.destroy_process_group()
