"""GPT-2 and Llama in plain PyTorch, since a GPU host may have nothing else."""

# mypy: allow-subclassing-any
from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional


def attend(query: Any, keys: Any, values: Any) -> Any:
    grouped = keys.size(1) != query.size(1)
    mixed = functional.scaled_dot_product_attention(
        query, keys, values, is_causal=True, enable_gqa=grouped
    )
    return mixed.transpose(1, 2).flatten(2)


def split_heads(x: Any, size: int) -> Any:
    return x.unflatten(2, (-1, size)).transpose(1, 2)


class Conv1D(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Any) -> Any:
        return functional.linear(x, self.weight.t(), self.bias)


class Gpt2Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head = width // heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": Conv1D(width, 3 * width), "c_proj": Conv1D(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": Conv1D(width, 4 * width), "c_proj": Conv1D(4 * width, width)}
        )

    def forward(self, x: Any) -> Any:
        parts = self.attn.c_attn(self.ln_1(x)).chunk(3, 2)
        x = x + self.attn.c_proj(attend(*(split_heads(part, self.head) for part in parts)))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["n_embd"]
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(config["vocab_size"], width),
                "wpe": nn.Embedding(config["n_positions"], width),
                "h": nn.ModuleList(
                    Gpt2Block(width, config["n_head"]) for _ in range(config["n_layer"])
                ),
                "ln_f": nn.LayerNorm(width),
            }
        )

    def blocks(self) -> Any:
        return self.transformer.h

    def forward(self, tokens: Any) -> Any:
        body = self.transformer
        x = body.wte(tokens) + body.wpe(torch.arange(tokens.size(1), device=tokens.device))
        for block in body.h:
            x = block(x)
        return functional.linear(body.ln_f(x), body.wte.weight)


class LlamaBlock(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.head = width // config["num_attention_heads"]
        shared = self.head * config["num_key_value_heads"]
        self.query, self.key, self.value, self.out, self.gate, self.up = (
            nn.Linear(width, size, bias=False)
            for size in (width, shared, shared, width, inner, inner)
        )
        self.down = nn.Linear(inner, width, bias=False)
        self.norm_1, self.norm_2 = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x: Any, cosine: Any, signed_sine: Any) -> Any:
        normed = self.norm_1(x)
        query, keys, values = (
            split_heads(part(normed), self.head) for part in (self.query, self.key, self.value)
        )
        query, keys = (
            torch.addcmul(y * cosine, y.roll(self.head // 2, 3), signed_sine) for y in (query, keys)
        )
        x = x + self.out(attend(query, keys, values))
        normed = self.norm_2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.tokens = nn.Embedding(config["vocab_size"], width)
        self.layers = nn.ModuleList(LlamaBlock(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, config["vocab_size"], bias=False)

    def blocks(self) -> Any:
        return self.layers

    def forward(self, tokens: Any) -> Any:
        x, head = self.tokens(tokens), self.layers[0].head
        rates = 10000 ** -(torch.arange(0, head, 2, device=x.device) / head)
        angles = torch.arange(x.size(1), device=x.device)[:, None] * rates
        cosine = angles.cos().repeat(1, 2).to(x.dtype)
        signed_sine = torch.cat([-angles.sin(), angles.sin()], 1).to(x.dtype)
        for layer in self.layers:
            x = layer(x, cosine, signed_sine)
        return self.head(self.norm(x))


def build(config: dict[str, Any]) -> Any:
    return Gpt2(config) if config["model_type"] == "gpt2" else Llama(config)


def initialize(model: Any) -> Any:
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
        else:
            nn.init.constant_(parameter, 0 if name.endswith("bias") else 1)
    return model
