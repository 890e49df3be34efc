"""Whole and local state dicts of nested modules with a shared weight, loaded back.

zeroshard launch -n 2 python state_dicts.py
"""

import torch
from torch import nn

import zeroshard as zs


def build() -> tuple[nn.Module, zs.Optimizer]:
    with zs.ZeroInit():
        inner = nn.Sequential(nn.Linear(7, 7), nn.Tanh())
        model = nn.Sequential(nn.Embedding(11, 7), inner, nn.Linear(7, 11))
        model[2].weight = model[0].weight
    return model, zs.Optimizer(model, torch.optim.AdamW(model.parameters()))


tokens = torch.arange(11, device=zs.device())
model, optimizer = build()
nn.functional.cross_entropy(model(tokens), tokens).backward()
optimizer.step()

from_whole, first = build()
from_whole.load_state_dict(optimizer.engine.state_dict())
from_local, second = build()
second.engine.load_local_state_dict(optimizer.engine.local_state_dict())

errors = [(each(tokens) - model(tokens)).abs().max() for each in (from_whole, from_local)]
if zs.rank() == 0:
    print(f"The outputs differ by {max(errors):g}")
