"""One rank of the comparisons in which ranks may do different work. It takes peer.py's task."""

from __future__ import annotations

import json
import sys
from typing import Any

import torch
import transformers
from measure import DEVICE, Meter

import zeroshard as zs

_IMAGE_TOKEN = 5


def step_with_images(task: dict[str, Any], meter: Meter) -> None:
    """With `skips`, every second rank has a batch with no image."""
    text = transformers.AutoConfig.for_model(**task["shape"], use_cache=False)
    width = text.hidden_size
    vision = transformers.CLIPVisionConfig(
        hidden_size=width, intermediate_size=4 * width, num_attention_heads=4, image_size=64,
        num_hidden_layers=text.num_hidden_layers // 2 + 1, patch_size=8,
    )  # fmt: skip
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=_IMAGE_TOKEN
    )
    with zs.ZeroInit():
        model = transformers.LlavaForConditionalGeneration(config)
    engine = zs.Engine(model, task["config"])
    tokens = torch.full((1, 128), _IMAGE_TOKEN + 1, device=DEVICE)
    images = {}
    if not task["skips"] or zs.rank() % 2 == 0:
        tokens[:, :64] = _IMAGE_TOKEN
        images["pixel_values"] = torch.ones(1, 3, 64, 64, device=DEVICE)
    for _ in range(task["steps"]):
        with meter.timing():
            engine.backward(model(input_ids=tokens, labels=tokens, **images).loss)
            engine.step()


def generate(task: dict[str, Any], meter: Meter) -> None:
    with zs.ZeroInit() if task["sharded"] else zs.ZeroInit.Pause():
        model = transformers.AutoModelForCausalLM.from_pretrained(task["model"])
    if not task["sharded"]:
        model.to(DEVICE)
    prompt = torch.arange(8, device=DEVICE).view(1, -1)
    for _ in range(task["steps"]):
        with meter.timing():
            model.generate(prompt, min_new_tokens=64, max_new_tokens=64, do_sample=False)


def main() -> None:
    task = json.loads(sys.argv[1])
    torch.distributed.init_process_group("gloo")
    meter = Meter()
    (generate if task["work"] == "generate" else step_with_images)(task, meter)
    meter.report()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
