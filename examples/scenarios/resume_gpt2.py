"""Trains a small GPT-2 up to a step, from the checkpoint in the folder if there is one.

zeroshard launch -n 2 python resume_gpt2.py FOLDER --stage 1 --until 2
zeroshard launch -n 3 python resume_gpt2.py FOLDER --stage 2 --until 4 --offload
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import zeroshard.deepspeed as deepspeed

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--stage", type=int, required=True)
parser.add_argument("--until", type=int, required=True)
parser.add_argument("--offload", action="store_true")
options = parser.parse_args()
config = {
    "train_batch_size": 6,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4}},
    "scheduler": {
        "type": "WarmupCosineLR",
        "params": {"warmup_num_steps": 2, "total_num_steps": 9},
    },
    "zero_optimization": {
        "stage": options.stage,
        "offload_optimizer": {"device": "cpu" if options.offload else "none"},
    },
}

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=53, n_positions=9, n_embd=20, n_layer=2, n_head=2))
engine, *_ = deepspeed.initialize(model=model.eval(), config=config)  # With no dropout.
engine.load_checkpoint(options.folder)
while engine.global_steps < options.until:
    batch = torch.randint(53, (6, 9), generator=torch.Generator().manual_seed(engine.global_steps))
    tokens = batch[engine.global_rank :: engine.world_size].to(engine.device)
    loss = engine(tokens, labels=tokens).loss
    engine.backward(loss)
    engine.step()
    deepspeed.comm.all_reduce(total := loss.detach())
    if engine.global_rank == 0:
        print(f"step {engine.global_steps}: loss {total / engine.world_size:.6f}")
engine.save_checkpoint(options.folder)
