"""Optimizers of the kinds that users write, and a table of those that the tests draw from."""

import torch
from torch import optim


class Lamb(optim.Optimizer):
    """Needs whole tensors, counts its steps in the group, and keeps state that is no tensor."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for p in (each for each in group["params"] if each.grad is not None):
                state = self.state[p]
                state.setdefault("norms", []).append(p.grad.norm())
                state["rows"] = 0.5 * state.get("rows", 0) + p.grad.abs().mean(-1, keepdim=True)
                change = p.grad / (state["rows"] + sum(state["norms"]) + 1e-3)
                p.data = p - group["lr"] * change * (1 + p.norm()) / group["step"] ** 0.5


class Normalized(optim.Optimizer):
    """Looks across all its tensors."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.total = 1.0

    @torch.no_grad()
    def step(self, closure=None):
        pairs = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        self.total += float(sum(p.grad.square().sum() for _, p in pairs))
        for group, p in pairs:
            p -= group["lr"] * p.grad / self.total**0.5


class Lookahead(optim.Optimizer):
    """Wraps another optimizer, whose state must be saved too."""

    def __init__(self, parameters, lr):
        self.inner = optim.SGD(parameters, lr, momentum=0.8)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.inner.param_groups = self.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        for p in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            p.copy_(self.state[p].setdefault("slow", p.clone()).lerp_(p, 0.5))


TABLE = {
    "AdamW": lambda p: optim.AdamW(p, 0.01, eps=1e-3, weight_decay=0.1),
    "Adam": lambda p: optim.Adam(p, 0.01, eps=1e-3, weight_decay=0.1),
    "amsgrad": lambda p: optim.AdamW(p, 0.01, eps=1e-3, amsgrad=True),
    "SGD": lambda p: optim.SGD(p, 0.05, momentum=0.8, dampening=0.1),
    "nesterov": lambda p: optim.SGD(p, 0.05, momentum=0.8, nesterov=True, weight_decay=0.01),
    "RMSprop": lambda p: optim.RMSprop(p, 0.003, eps=1e-2, momentum=0.5, centered=True),
    "Adagrad": lambda p: optim.Adagrad(p, 0.05, initial_accumulator_value=0.1),
    "NAdam": lambda p: optim.NAdam(p, 0.01, eps=1e-3),
    "Adafactor": lambda p: optim.Adafactor(p, 0.02, eps=(1e-3, 1e-3)),
    "Lamb": lambda p: Lamb(p, 0.02),
    "Normalized": lambda p: Normalized(p, 0.1),
    "Lookahead": lambda p: Lookahead(p, 0.05),
}
