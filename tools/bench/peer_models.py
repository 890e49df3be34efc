"""GPT-2 and Llama with Hugging Face's names, in plain PyTorch: a GPU host may have no more."""

# mypy: allow-subclassing-any
from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


_INITIALIZES: ContextVar[bool] = ContextVar("initializes", default=True)


@contextmanager
def no_initializers() -> Iterator[None]:
    token = _INITIALIZES.set(False)
    yield
    _INITIALIZES.reset(token)


class Matrix(nn.Module):
    """It is initialized once, and not first by PyTorch's default and then again."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if _INITIALIZES.get():
            nn.init.normal_(self.weight, std=0.02)


class Embedding(Matrix):
    def forward(self, tokens: Any) -> Any:
        return functional.embedding(tokens, self.weight)


class Linear(Matrix):
    def forward(self, x: Any) -> Any:
        return functional.linear(x, self.weight)


class Conv1D(Matrix):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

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
                "wte": Embedding(config["vocab_size"], width),
                "wpe": Embedding(config["n_positions"], width),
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
        outputs = {"q_proj": width, "k_proj": shared, "v_proj": shared, "o_proj": width}
        self.self_attn = nn.ModuleDict({key: Linear(size, width) for key, size in outputs.items()})
        self.mlp = nn.ModuleDict({key: Linear(inner, width) for key in ("gate_proj", "up_proj")})
        self.mlp["down_proj"] = Linear(width, inner)
        self.input_layernorm = nn.RMSNorm(width, 1e-6)
        self.post_attention_layernorm = nn.RMSNorm(width, 1e-6)

    def forward(self, x: Any, cosine: Any, signed_sine: Any) -> Any:
        normed = self.input_layernorm(x)
        query, keys, values = (
            split_heads(self.self_attn[f"{part}_proj"](normed), self.head) for part in "qkv"
        )
        query, keys = (
            torch.addcmul(y * cosine, y.roll(self.head // 2, 3), signed_sine) for y in (query, keys)
        )
        x = x + self.self_attn.o_proj(attend(query, keys, values))
        normed, mlp = self.post_attention_layernorm(x), self.mlp
        return x + mlp.down_proj(functional.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))


class Llama(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        size = (config["vocab_size"], config["hidden_size"])
        layers = nn.ModuleList(LlamaBlock(config) for _ in range(config["num_hidden_layers"]))
        self.model = nn.ModuleDict(
            {"embed_tokens": Embedding(*size), "layers": layers, "norm": nn.RMSNorm(size[1], 1e-6)}
        )
        self.lm_head = None if config.get("tie_word_embeddings") else Linear(*size)

    def blocks(self) -> Any:
        return self.model.layers

    def forward(self, tokens: Any) -> Any:
        body = self.model
        x, head = body.embed_tokens(tokens), body.layers[0].head
        rates = 10000 ** -(torch.arange(0, head, 2, device=x.device) / head)
        angles = torch.arange(x.size(1), device=x.device)[:, None] * rates
        cosine = angles.cos().repeat(1, 2).to(x.dtype)
        signed_sine = torch.cat([-angles.sin(), angles.sin()], 1).to(x.dtype)
        for layer in body.layers:
            x = layer(x, cosine, signed_sine)
        return functional.linear(body.norm(x), (self.lm_head or body.embed_tokens).weight)


def build(config: dict[str, Any]) -> Any:
    return Gpt2(config) if config["model_type"] == "gpt2" else Llama(config)
