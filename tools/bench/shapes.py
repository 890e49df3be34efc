"""The models of the benchmarks, as Hugging Face configs."""

from __future__ import annotations

from typing import Any


def gpt2(layers: int, width: int, heads: int, vocabulary: int = 50257) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_embd": width,
        "n_head": heads,
        "vocab_size": vocabulary,
        "n_positions": 1024 if vocabulary > 256 else 256,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0),
    }


def llama(layers: int, width: int, inner: int, key_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": 32,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }


SHAPES = {
    "GPT-2 tiny": gpt2(2, 128, 8, 256),
    "GPT-2 124M": gpt2(12, 768, 12),
    "GPT-2 774M": gpt2(36, 1280, 20),
    "Llama 88M": {**llama(8, 512, 1408, 2, 64000), "num_attention_heads": 8},
    "Llama 134M": llama(12, 768, 2048, 32, 32000),
    "Llama 1B": {**llama(16, 2048, 8192, 8, 128256), "tie_word_embeddings": True},
    "Llama 1.1B": llama(22, 2048, 5632, 4, 32000),
    "Llama 1.1B in 10 times the tensors": llama(222, 640, 2000, 4, 32000),
    "Llama 8B": llama(32, 4096, 14336, 8, 128256),
    "Llama 70B": llama(80, 8192, 28672, 8, 128256),
    "13M parameters": gpt2(4, 512, 8, 256),
    "126M parameters": gpt2(40, 512, 8, 256),
    "1,000 tensors": gpt2(83, 16, 2, 256),
    "10,000 tensors": gpt2(833, 16, 2, 256),
}


def shrunk(shape: dict[str, Any]) -> dict[str, Any]:
    """A small stand-in, for trying the benchmarks themselves."""
    return {**shape, **(gpt2(2, 32, 2, 256) if "n_layer" in shape else llama(2, 64, 96, 4, 256))}
