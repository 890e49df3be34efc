"""The steps that use the Python package."""

from __future__ import annotations

import json
import os
import sys
from functools import partial
from pathlib import Path

from host import Host
from results import compare_losses, outcome
from supervisor import Program
from tables import config_of


def _script(name: str, *arguments: object) -> list[object]:
    return [sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments]


def features(host: Host) -> None:
    """from_pretrained, the Trainer, saving, resuming, Triton, an LSTM and compile()."""
    check = host.supervisor.check

    def layers(ranks: int, *names: str) -> Program:
        command = [*host.launch(ranks), *_script("check_layers", *names)]
        return Program(f"the layers on {ranks} rank(s) ({', '.join(names)})", command)

    def resume() -> None:
        folder = host.scratch / "resumed"
        if check(Program("the run that saves", _script("check_resume", folder, "save"))):
            check(Program("the run that resumes", _script("check_resume", folder, "resume")))

    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    place = {"CUDA_VISIBLE_DEVICES": first_gpu}
    # Only on several ranks are weights gathered. Compiling takes long, so it gets a job of its own.
    programs = (
        Program("transformers", _script("check_transformers", host.scratch / "tuned"), place),
        layers(2, "compile"),
        layers(2, "LSTM", "Triton"),
        layers(1, "LSTM", "Triton", "compile"),
    )
    host.side_by_side([resume, *(partial(check, each) for each in programs)])


def llama(host: Host) -> None:
    """Steps of transformers' Llama 1B: zeroshard, plain PyTorch and FSDP2."""
    batches = ("1x8", "4x16") if host.small else ("1x512", "4x2048")
    losses = {}
    for side in ("zeroshard", "plain", "FSDP2"):
        path = host.scratch / f"{side}-losses.json"
        command = _script("time_steps", side, host.config_file("Llama 1B"), path, *batches)
        host.supervisor.check(Program(f"the steps of {side}", [*host.launch(1), *command]))
        if path.exists():
            losses[side] = json.loads(path.read_text())
        if side != "zeroshard" and {side, "zeroshard"} <= set(losses):
            compare = partial(compare_losses, losses["zeroshard"], losses[side])
            host.supervisor.say(outcome(f"zeroshard beside {side}", compare))


def two_ranks(host: Host) -> None:
    """Two ranks over NCCL: losses, uneven lengths, a late rank and a killed rank."""
    launch, script = host.launch(2, nccl=True), _script("check_ranks")
    # The launcher would end rank 0 too, so this hides the death of rank 1 from it.
    hide_death = ("sh", "-c", '"$@" || [ "$RANK" = 1 ]', "sh")
    host.check_all(
        [
            Program("the healthy job", [*launch, *script, "training", "uneven lengths"]),
            Program("the job with a late rank", [*launch, *script, "a late rank"]),
            Program("the job with a killed rank", [*launch, *hide_death, *script, "a killed rank"]),
        ]
    )


def speed(host: Host) -> None:
    """Every kernel's bandwidth, Llama 8B's init, loading Llama 1B, and QLoRA on Llama 8B."""
    small, large = host.config_file("Llama 1B"), host.config_file("Llama 8B")
    kernels = {"work": "all", "bytes": 1 << 16 if host.small else 4 << 30}
    init = {"work": "init", "model": str(large), "config": config_of(bf16=True), "warm_mib": 0}
    for program in (
        Program("kernels", ["zeroshard_kernel_bench", json.dumps(kernels)], figures="GB/s"),
        Program("Llama 8B's init in C++", ["zeroshard_bench", json.dumps(init)], figures="seconds"),
        Program("large models", _script("time_models", small, large, 16 if host.small else 2048)),
    ):
        host.supervisor.check(program)
