"""The comparisons of mixtures of experts."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from runner import FAST_MALLOC, LEAN_MALLOC, WARM_UP_STEPS, Json, Runner
from tables import Table, agreement, config_of, side_of

_FILES = 163


def _qwen(layers: int, width: int, inner: int, experts: int, chosen: int, **more: int) -> Json:
    return {
        "model_type": "qwen3_moe", "num_hidden_layers": layers, "hidden_size": width,
        "moe_intermediate_size": inner, "num_experts": experts, "num_experts_per_tok": chosen,
        "num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 4096, **more,
    }  # fmt: skip


_TINY = _qwen(2, 64, 64, 8, 2)


def _divided(degree: int) -> Json:
    section = {"enabled": True, "autoep_size": degree}
    return {**config_of(), "gradient_clipping": 0, "expert_parallel": section}


def experts_folder(runner: Runner) -> Path:
    """Qwen3-MoE 160M with random weights, as transformers saves it."""
    folder = runner.scratch / "experts"
    shape = _TINY if runner.options.small else _qwen(6, 512, 256, 64, 4)
    if not folder.exists():
        writer = side_of(
            "Python", {"script": "experts.py"}, work="write", model=folder, shape=shape
        )
        writer.ranks = 1
        runner.run(writer, {})
        os.sync()
    return folder


def experts(runner: Runner) -> Iterator[Table]:
    task: Json = {"script": "experts.py", "model": experts_folder(runner)}
    for length, steps in ((128, 6), (2048, 1)):
        task |= {"work": "step", "length": length, "steps": WARM_UP_STEPS + steps}
        task["config"] = _divided(runner.options.ranks)
        sides = [
            side_of("Python", task, "zeroshard"),
            side_of("transformers", task, "transformers' expert parallelism"),
            side_of("DeepSpeed", task, "DeepSpeed's AutoEP"),
            side_of("Python", task, "zeroshard at plain stage 3", config=_divided(1)),
        ]
        runner.time(sides, FAST_MALLOC)
        runner.weigh(sides if length == 128 else [])
        yield Table(f"Step of Qwen3-MoE 160M, {length} tokens a rank", sides, agreement(sides))


def expert_qlora(runner: Runner) -> Iterator[Table]:
    real = _qwen(48, 2048, 768, 128, 8, num_attention_heads=32, head_dim=128, vocab_size=151936)
    task = {"script": "experts.py", "work": "qlora", "length": 8}
    side = side_of("Python", task, "zeroshard", shape=_TINY if runner.options.small else real)
    side.ranks = 1
    title = "QLoRA step, Qwen3-30B-A3B in bf16, 8 tokens, the program included"
    yield Table(title, runner.time([side], LEAN_MALLOC))


def _deepseek_tensors(layers: int, experts: int) -> Iterator[tuple[str, str, list[int]]]:
    """The names, dtypes and shapes in DeepSeek-V3's published files."""

    def matrix(name: str, rows: int, columns: int) -> Iterator[tuple[str, str, list[int]]]:
        yield f"{name}.weight", "F8_E4M3", [rows, columns]
        yield f"{name}.weight_scale_inv", "F32", [-(-rows // 128), -(-columns // 128)]

    def mlp(name: str, inner: int) -> Iterator[tuple[str, str, list[int]]]:
        yield from matrix(f"{name}.gate_proj", inner, 7168)
        yield from matrix(f"{name}.up_proj", inner, 7168)
        yield from matrix(f"{name}.down_proj", 7168, inner)

    yield "model.embed_tokens.weight", "BF16", [129280, 7168]
    yield "lm_head.weight", "BF16", [129280, 7168]
    yield "model.norm.weight", "BF16", [7168]
    attention = {
        "q_a_proj": (1536, 7168), "q_b_proj": (24576, 1536), "kv_a_proj_with_mqa": (576, 7168),
        "kv_b_proj": (32768, 512), "o_proj": (7168, 16384),
    }  # fmt: skip
    norms = {
        "input": 7168, "post_attention": 7168, "self_attn.q_a": 1536, "self_attn.kv_a": 512,
    }  # fmt: skip
    for number in range(layers):
        layer = f"model.layers.{number}"
        yield from ((f"{layer}.{n}_layernorm.weight", "BF16", [size]) for n, size in norms.items())
        for name, sizes in attention.items():
            yield from matrix(f"{layer}.self_attn.{name}", *sizes)
        if number < 3:
            yield from mlp(f"{layer}.mlp", 18432)
            continue
        yield f"{layer}.mlp.gate.weight", "BF16", [experts, 7168]
        yield f"{layer}.mlp.gate.e_score_correction_bias", "F32", [experts]
        yield from mlp(f"{layer}.mlp.shared_experts", 2048)
        for expert in range(experts):
            yield from mlp(f"{layer}.mlp.experts.{expert}", 2048)


def _write_sparse_deepseek(folder: Path, layers: int, experts: int) -> int:
    """Writes files that have only their headers, and returns their size."""
    folder.mkdir()
    tensors, places, total = list(_deepseek_tensors(layers, experts)), {}, 0
    count = -(-len(tensors) // _FILES)
    for first in range(0, len(tensors), count):
        file, header, size = f"model-{first // count:05}.safetensors", {}, 0
        for name, dtype, shape in tensors[first : first + count]:
            end = size + math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}
            places[name], size = file, end
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as stream:
            stream.write(struct.pack("<Q", len(text)) + text)
            stream.truncate(8 + len(text) + size)
        total += size
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"model_type": "deepseek_v3", "num_hidden_layers": layers, "n_routed_experts": experts}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return total


def expert_load(runner: Runner) -> Iterator[Table]:
    folder, warm_up = runner.scratch / "deepseek", runner.scratch / "deepseek's start"
    share = _write_sparse_deepseek(folder, 4 if runner.options.small else 61, 256) / 1024
    _write_sparse_deepseek(warm_up, 1, 256)
    task = {"script": "experts.py", "work": "load", "model": folder, "warm_up": warm_up}
    side = side_of("Python", task, "zeroshard", config=_divided(256))
    side.ranks, side.env = 1, {"ZEROSHARD_REHEARSE": "0/1024"}
    runner.time([side], LEAN_MALLOC)
    read, shards = side.disk_bytes
    note = (
        f"Its shards take {shards >> 20} MiB. It reads {read / share:.2f}x its share of the files."
    )
    yield Table("Load DeepSeek-V3 671B from sparse FP8 files, as rank 0 of 1,024", [side], note)


EXPERT_WORKS = (experts, expert_qlora, expert_load)
