"""Trains in bf16, and reads the fp32 weights from the checkpoint on one rank.

zeroshard launch -n 2 python zero_to_fp32.py FOLDER STAGE
"""

import sys

import torch

import zeroshard.deepspeed as deepspeed
from zeroshard.deepspeed.utils import safe_get_full_fp32_param
from zeroshard.deepspeed.utils.zero_to_fp32 import (
    get_fp32_state_dict_from_zero_checkpoint,
    load_state_dict_from_zero_checkpoint,
)

folder, stage = sys.argv[1], int(sys.argv[2])
config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01}},
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
}
with deepspeed.zero.Init(config_dict_or_path=config, enabled=stage == 3):
    model = torch.nn.Linear(5, 7)
engine, *_ = deepspeed.initialize(model=model, config=config)
for _step in range(3):
    inputs = torch.randn(4, 5, dtype=torch.bfloat16, device=engine.device)
    engine.backward(engine(inputs).square().mean())
    engine.step()
engine.save_checkpoint(folder)

trained = safe_get_full_fp32_param(model.weight)
if engine.global_rank == 0 and trained is not None:
    state = get_fp32_state_dict_from_zero_checkpoint(folder)
    fresh = load_state_dict_from_zero_checkpoint(torch.nn.Linear(5, 7), folder)
    errors = [(each - trained.cpu()).abs().max() for each in (state["weight"], fresh.weight)]
    print(f"The weights are {state['weight'].dtype}, and differ by {max(errors):g}")
