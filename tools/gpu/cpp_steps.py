"""The steps that use the C++ programs."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from gtest import run_tests
from host import BUNDLE, Host
from results import compare_losses, outcome
from shapes import gpt2
from supervisor import Program
from tables import config_of

_KERNEL_TESTS = (
    "Encoding.*:Update.*:Convert.*:Squares.*:Logits.*:Fused.*:Fill.Every*:Fill.Any*:Adam8bit.Takes*"
)
_NCCL_TESTS = (
    "Streams.*:Comm.CollectivesConform:Engine.StageThree*:Engine.Every*:Hybrid.*"
    ":TensorParallel.ThePublic*:Divergence.*:Failure.ARankThatDies*:*Async*"
)
_SECONDS_FOR_A_TEST = 30


def _sanitize(host: Host, tool: str, wanted: str) -> None:
    if host.gpus == 0:
        host.supervisor.say(f"skipped: {tool} needs a GPU")
        return
    flags = ("--tool", tool, "--target-processes", "all", "--error-exitcode", "1")
    # Without the cache, each tensor is an allocation of its own, and so an overrun leaves it.
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run_tests(host, wanted, Program(f"under {tool}", [host.sanitizer(), *flags], env))


def memcheck(host: Host) -> None:
    """The kernels' tests under compute-sanitizer's memcheck."""
    _sanitize(host, "memcheck", _KERNEL_TESTS)


def racecheck(host: Host) -> None:
    """The tests of the kernels that share memory, under racecheck."""
    _sanitize(host, "racecheck", "Logits.AnOverflow*:Squares.*")


def tests(host: Host) -> None:
    """The test suite, beginning with streams and offload."""
    limit = _SECONDS_FOR_A_TEST * host.options.slowdown
    run_tests(host, "*", Program("on CUDA" if host.gpus else "on the CPU", [], limit=limit))


def tests_over_nccl(host: Host) -> None:
    """The tests of streams, meshes, saves and failures, with NCCL on a shared GPU."""
    if host.gpus == 0:
        host.supervisor.say("skipped: NCCL needs a GPU")
        return
    env = {"ZEROSHARD_BACKEND": "nccl", "ZEROSHARD_TEST_SHARE_GPU": "1"}
    limit = _SECONDS_FOR_A_TEST * host.options.slowdown
    # An NCCL kernel spins while it waits, which takes the GPU from every other process.
    run_tests(host, _NCCL_TESTS, Program("over NCCL", [], env, limit), most=2)


def _text() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(BUNDLE.glob("bench/*.py")))


def _losses(run: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def main_job(host: Host) -> None:
    """A GPT-2 in bf16 on 8 ranks, resumed on 3 and consolidated, beside one rank on the CPU."""
    check, model, data = host.supervisor.check, host.scratch / "gpt2.json", host.scratch / "text"
    model.write_text(json.dumps(gpt2(2, 60, 3, 256)))
    data.write_bytes(_text())
    train = ("zeroshard", "train", "--model", model, "--data", data, "--precision", "bf16")
    flags = ("--batch-size", 24, "--seq-len", 32, "--async-save", "--resume")

    twin = host.scratch / "twin"
    command = [*train, *flags, "--steps", 10, "--out", twin]
    has_twin = check(Program("the main job's twin", command, {"ZEROSHARD_DEVICE": "cpu"}))

    def run(name: str, nccl: bool) -> None:
        out = host.scratch / name
        for ranks, steps in ((8, 5), (3, 10)):
            command = [*host.launch(ranks, nccl), *train, *flags, "--steps", steps, "--out", out]
            if not check(Program(f"{name} on {ranks} ranks", command)):
                return
        check(Program(f"{name}, consolidated", ["zeroshard", "consolidate", out, f"{out}.pt"]))
        if has_twin:
            host.supervisor.say(outcome(name, lambda: compare_losses(_losses(out), _losses(twin))))

    run("the main job", nccl=False)
    if 0 < host.gpus < 8:
        run("the main job over NCCL", nccl=True)


def rehearsal(host: Host) -> None:
    """Rank 0 of 8 of Llama 8B, with and without offload."""
    data, config = host.scratch / "tokens.bin", host.scratch / "offload.json"
    # Each byte becomes a token of 16 bits.
    data.write_bytes(_text().decode("latin-1").encode("utf-16-le"))
    on_host = {"device": "cpu"}
    zero = config_of(offload_param=on_host, offload_optimizer=on_host)["zero_optimization"]
    config.write_text(json.dumps({"zero_optimization": zero}))
    model, length = ("llama-tiny", 32) if host.small else ("llama-8b", 2048)
    train = ("zeroshard", "train", "-n", 8, "--rehearse", 0, "--model", model, "--seq-len", length)
    flags = (
        "--data",
        data,
        "--precision",
        "bf16",
        "--val-fraction",
        0,
        "--out",
        host.scratch / "0",
    )
    for name, more in (
        ("rank 0 of 8", ("--steps", 5)),
        ("rank 0 of 8 with offload", ("--steps", 3, "--config", config)),
    ):
        host.supervisor.check(Program(name, [*train, *flags, *more], figures=r"\d"))


def _compare(host: Host, work: str) -> None:
    command = [sys.executable, BUNDLE / "bench/compare.py", BUNDLE / "bin", "--only", work]
    flags = ["--ranks", host.gpus or 2, "--repeats", 1, *(["--small"] if host.small else [])]
    host.supervisor.check(Program(work, [*command, *flags], figures=r"\d s\b|MFU"))


def benchmarks(host: Host) -> None:
    """The C++ Llama beside FSDP2: the init of 8B and a step of 1B."""
    _compare(host, "gpu_init")
    _compare(host, "gpu_step")


def offload(host: Host) -> None:
    """A step of the C++ Llama 1B with the optimizer in host memory."""
    _compare(host, "gpu_offload")
