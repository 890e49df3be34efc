"""Small mixtures of experts, and folders of them in the formats in which they are published."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

_COMMON = {
    "vocab_size": 53, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False,
}  # fmt: skip
_GROUPED = {
    "n_routed_experts": 12, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}  # fmt: skip
SIZES = {
    "mixtral": {"num_local_experts": 12, "output_router_logits": True},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 32, "output_router_logits": True},
    "deepseek_v3": {
        **_GROUPED, "q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8, "v_head_dim": 8,
    },
    "gpt_oss": {"num_local_experts": 12, "head_dim": 16},
    "glm4_moe": {**_GROUPED, "head_dim": 16},
}  # fmt: skip
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def config(family, **changes):
    return hf.AutoConfig.for_model(family, **{**_COMMON, **SIZES[family], **changes})


def save(family, folder, **changes):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config(family, **changes))
    with torch.no_grad():
        for each in model.parameters():
            each.add_(0.05 * torch.randn_like(each))
    model.save_pretrained(folder)
    return folder


def divided(degree, stage=3, **more):
    section = {"enabled": True, "autoep_size": degree}
    return {"expert_parallel": section, "zero_optimization": {"stage": stage}, **more}


def _unpack(codes):
    return FP4[torch.stack([codes & 15, codes >> 4], -1).long()].flatten(-2)


def fp8(name, weight, block=(16, 32), scales=torch.float32):
    """Like the next two, returns random stored tensors, and the values that they stand for."""
    codes = (torch.randn(weight.shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    grid = [-(-size // step) for size, step in zip(weight.shape, block)]
    stored = factors = torch.rand(grid) * 1e-3
    if scales == torch.uint8:
        stored = torch.randint(114, 118, grid, dtype=scales)
        factors = (stored - 127.0).exp2()
    for dim, step in enumerate(block):
        factors = factors.repeat_interleave(step, dim).narrow(dim, 0, weight.shape[dim])
    return {name: codes, f"{name}_scale_inv": stored}, codes.float() * factors


def nvfp4(name, weight):
    rows, columns = weight.shape
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    scales, common = (torch.rand(rows, columns // 16) * 9).to(torch.float8_e4m3fn), torch.rand(())
    values = _unpack(codes) * (scales.float() * (common / 99)).repeat_interleave(16, 1)
    stored = {name: codes, f"{name}_scale": scales, f"{name}_scale_2": common / 99}
    return stored | {name.replace("weight", "input_scale"): torch.ones(())}, values


def mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, codes.shape[:-1], dtype=torch.uint8)
    values = (_unpack(codes) * (scales[..., None] - 127.0).exp2()).flatten(2).mT.contiguous()
    return {f"{name}_blocks": codes, f"{name}_scales": scales}, values


def publish(family, folder, encode, settings):
    """Writes `folder / "codes"`, whose scales have their own file, and `folder / "values"`."""
    values, files = load_file(save(family, folder / "values") / "model.safetensors"), ({}, {})
    for name, weight in values.items():
        is_chosen = weight.dim() == 3 if encode is mxfp4 else weight.dim() == 2 and "layers" in name
        stored = {name: weight}
        if is_chosen and not name.endswith(".gate.weight"):
            stored, values[name] = encode(name, weight)
        for key, tensor in stored.items():
            files["scale" in key][key] = tensor
    save_file(values, folder / "values/model.safetensors", {"format": "pt"})
    described = config(family)
    described.quantization_config = settings
    described.save_pretrained(folder / "codes")
    places = {}
    for number, tensors in enumerate(files, 1):
        file = f"model-0000{number}-of-00002.safetensors"
        save_file(tensors, folder / "codes" / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    index = json.dumps({"metadata": {}, "weight_map": places})
    (folder / "codes/model.safetensors.index.json").write_text(index)
