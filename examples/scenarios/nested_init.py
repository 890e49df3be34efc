"""Scopes nest, and transformers loads a pair of models in shards under an HfDeepSpeedConfig.

zeroshard launch -n 2 python nested_init.py VIT_AND_GPT2_FOLDER
"""

import sys

import torch
from transformers import VisionEncoderDecoderModel
from transformers.integrations import HfDeepSpeedConfig

import zeroshard.deepspeed as deepspeed

config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}

with deepspeed.zero.Init(config_dict_or_path=config):
    with deepspeed.zero.Init(config_dict_or_path=config):
        inner = torch.nn.Linear(5, 7)
    layers = torch.nn.Sequential(inner, torch.nn.Linear(7, 3))
    engine, *_ = deepspeed.initialize(model=layers, config=config)

kept = HfDeepSpeedConfig(config)  # It counts for as long as it is kept.
captioner = VisionEncoderDecoderModel.from_pretrained(sys.argv[1])

ids = [each.ds_id for model in (engine, captioner) for each in model.parameters()]
if deepspeed.comm.get_rank() == 0:
    print(f"{len(ids)} parameters have {len(set(ids))} IDs")
