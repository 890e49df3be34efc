"""What the project aims at in each comparison. A ratio is a peer's time over zeroshard's."""

TARGETS = {
    "init": "7x FSDP2, and a rehearsed rank's time falls in proportion to the number of ranks",
    "load": "3x FSDP2 in the slowest of 5 runs, and ahead of it with a cold disk or cold memory",
    "step": "at most 1.10x the floor's time, and 280 MiB above the model state",
    "step_variants": "2x FSDP2 and DeepSpeed",
    "python": "builds 3x FSDP2 and 10x DeepSpeed, loads 10x DeepSpeed, and steps ahead of DDP, "
    "2x FSDP2 and within 5% of the C++ models",
    "loop": "within 3% of the engine's time, in the same memory",
    "muon": "1.5x DDP",
    "uneven": "at most 1.1x the step in which no rank skips, and 1.3x the whole model's generation",
    "trainers": "2x the faster of FSDP2 and DeepSpeed in no more memory, and the Trainer within 5% "
    "of the plain loop",
    "experts": "at 128 tokens, 1.5x transformers' expert parallelism in no more memory",
    "expert_qlora": "within 20 GiB",
    "expert_load": "within its shards plus 256 MiB, and at most 1.5x its share of the bytes",
    "pretrained": "at least as fast as transformers, and 1.5x if possible",
    "long_sequences": "1.8x less memory than transformers, and no slower than with whole logits",
    "small_step": "at most 1.05x the floor's time",
    "update": "at most 1.25x the time of a multiplication in place",
    "checkpoint": "at most 1.25x the floor's time",
    "consolidate": "at most 1.5x the time of `cp`",
    "export": "at most 1.2x the stock save's time, and the largest tensor plus 256 MiB",
    "scaling": "at most 10x the time",
    "disk": "ahead of DeepSpeed, with under 24 bytes read and 20 written for each parameter",
    "large_disk": "a step takes at most 1.25x the larger of its traffic and its computation, in "
    "2 GiB, and the init takes at most 512 MiB",
    "qlora": "faster and leaner than PEFT with bitsandbytes",
    "large_qlora": "7 GiB for Llama 8B, and 21 GiB for Llama 70B",
    "adam_8bit": "within 1% of AdamW's loss",
    "gpu_init": "0.25 s on an H100",
    "gpu_step": "1.1x eager FSDP2, in less memory",
    "gpu_kernels": "80% of a copy's bandwidth",
}
