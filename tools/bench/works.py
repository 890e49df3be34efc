"""The comparisons. Each yields tables, whose other sides are compared with the first."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from expert_works import EXPERT_WORKS
from files import drop_from_cache, read_into_cache
from large_works import LARGE_WORKS
from runner import FAST_MALLOC, LEAN_MALLOC, WARM_UP_STEPS, Json, Runner, Side
from tables import Table, agreement, config_of, side_of, steps_of
from transformers_works import TRANSFORMERS_WORKS

_H100_BF16_FLOPS = 989.5e12
_SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Time for a virtual machine to hand its free memory back to its host.
_COOLING_SECONDS = 8


def init(runner: Runner) -> Iterator[Table]:
    task = {"work": "init", "model": runner.config_file("Llama 1.1B")}
    sides = [side_of(name, task) for name in ("zeroshard", "FSDP2", "DeepSpeed")]
    size = 4 * runner.parameters("Llama 1.1B")
    sides.append(side_of("bytes", task, "Floor: touching the bytes", bytes=size))
    yield Table("Random init, Llama 1.1B", runner.time(sides, LEAN_MALLOC), charted=True)

    # A rehearsal gives the one rank a core to itself, however many ranks it stands among.
    sides = [side_of("zeroshard", task, f"Rank 0 of {size}") for size in (2, 4, 8, 16)]
    for side in sides:
        size_text = side.name.split()[-1]
        side.ranks, side.env = 1, {"ZEROSHARD_REHEARSE": f"0/{size_text}", "OMP_NUM_THREADS": "1"}
    yield Table("The same for one rehearsed rank", runner.time(sides, LEAN_MALLOC))


def load(runner: Runner) -> Iterator[Table]:
    task: Json = {"work": "load", "model": runner.folder("GPT-2 774M")}
    sides = [side_of(name, task) for name in ("zeroshard", "FSDP2", "DeepSpeed")]
    for side in sides:
        side.prepare = partial(read_into_cache, side.task["model"])
    shard = 4 * runner.parameters("GPT-2 774M") / runner.options.ranks / 2**20
    note = f"A shard is {shard:.0f} MiB."
    # Five runs of the first two show the slowest load that a user should expect.
    runner.time(sides[:2], LEAN_MALLOC, least_repeats=5)
    runner.time(sides[2:], LEAN_MALLOC)
    yield Table("Load GPT-2 774M", sides, note, charted=True)

    def cool_memory() -> None:
        read_into_cache(task["model"])
        time.sleep(0 if runner.options.small else _COOLING_SECONDS)

    for title, prepare, changes in (
        ("from a cold disk", partial(drop_from_cache, task["model"]), {}),
        ("with cold memory", cool_memory, {"warm_mib": 0}),
    ):
        sides = [side_of(name, task | changes) for name in ("zeroshard", "FSDP2")]
        for side in sides:
            side.prepare = prepare
        yield Table(f"The same {title}", runner.time(sides, LEAN_MALLOC))


def _floor(runner: Runner, task: Json, steps: int) -> Table:
    floor = side_of("floor", task, "Floor: no communication", config=config_of(0))
    return Table(
        "The same, taking turns with the floor",
        runner.alternate(side_of("zeroshard", task), floor, steps),
    )


def _gpt2_steps(runner: Runner, steps: int) -> Json:
    return {**steps_of(runner.folder("GPT-2 124M"), 1, 128, steps), "warm_mib": 0}


def step(runner: Runner) -> Iterator[Table]:
    task = _gpt2_steps(runner, 5)
    sides = runner.time(
        [side_of(name, task) for name in ("zeroshard", "DDP", "FSDP2", "DeepSpeed")], FAST_MALLOC
    )
    runner.weigh(sides)
    state = 16 * runner.parameters("GPT-2 124M") / runner.options.ranks / 2**20
    note = f"{agreement(sides)} A rank's weights, gradients and moments take {state:.0f} MiB."
    yield Table("Stage 3 step, GPT-2 124M, 1 x 128 tokens a rank", sides, note, charted=True)
    yield _floor(runner, task, 10)


def step_variants(runner: Runner) -> Iterator[Table]:
    for title, config, steps in (
        ("in bf16", config_of(bf16=True), 5),
        (
            "with 4 micro-batches",
            {**config_of(), "gradient_accumulation_steps": 4},
            WARM_UP_STEPS + 1,
        ),
    ):
        task = {**_gpt2_steps(runner, steps), "config": config}
        sides = runner.time(
            [side_of(name, task) for name in ("zeroshard", "FSDP2", "DeepSpeed")], FAST_MALLOC
        )
        yield Table(f"Stage 3 step, GPT-2 124M, {title}", sides, agreement(sides))


def python(runner: Runner) -> Iterator[Table]:
    def sides_of(task: Json, *peers: str) -> list[Side]:
        task = {**task, "frameworks": "hf_frameworks"}
        return [
            side_of("Python", task, "zeroshard in Python"),
            *(side_of(name, task) for name in peers),
        ]

    for model in ("GPT-2 124M", "Llama 134M"):
        sides = sides_of({"work": "init", "model": runner.config_file(model)}, "FSDP2", "DeepSpeed")
        yield Table(f"Build transformers' {model} from a config", runner.time(sides, LEAN_MALLOC))
        sides = sides_of({"work": "load", "model": runner.folder(model)}, "DeepSpeed")
        for side in sides:
            side.prepare = partial(read_into_cache, side.task["model"])
        yield Table(f"from_pretrained, {model}", runner.time(sides, LEAN_MALLOC))
    for model in ("GPT-2 124M", "Llama 134M"):
        task = {**steps_of(runner.folder(model), 1, 128, 6), "warm_mib": 0}
        sides = [*sides_of(task, "DDP", "FSDP2"), side_of("zeroshard", task, "zeroshard in C++")]
        runner.time(sides, FAST_MALLOC)
        yield Table(f"Stage 3 step, transformers' {model}", sides, agreement(sides))


def loop(runner: Runner) -> Iterator[Table]:
    task = {**_gpt2_steps(runner, 8), "frameworks": "hf_frameworks"}
    sides = [side_of("Python", task, "The engine"), side_of("loop", task, "PyTorch's own loop")]
    runner.weigh(runner.time(sides, FAST_MALLOC))
    yield Table("Stage 3 step with AdamW, transformers' GPT-2 124M", sides, agreement(sides))


def muon(runner: Runner) -> Iterator[Table]:
    task = {**_gpt2_steps(runner, WARM_UP_STEPS + 2), "frameworks": "hf_frameworks"}
    sides = [side_of("Muon", task, "zeroshard"), side_of("DDP with Muon", task)]
    runner.time(sides, FAST_MALLOC)
    # The iteration is in bf16, and turns a difference in the last bit into one of about 1%.
    yield Table("Step with Muon, transformers' GPT-2 124M", sides, agreement(sides, in_bf16=True))


def uneven(runner: Runner) -> Iterator[Table]:
    task: Json = {"script": "uneven.py", "work": "step", "steps": WARM_UP_STEPS + 4}
    task["shape"] = runner.shape("Llama 134M")
    sides = [
        side_of("Python", task, "Every rank has an image", skips=False),
        side_of("Python", task, "Half of the ranks skip the tower", skips=True),
    ]
    yield Table("Stage 3 step, Llama 134M with a vision tower", runner.time(sides, FAST_MALLOC))
    task = {"script": "uneven.py", "work": "generate", "steps": WARM_UP_STEPS + 1}
    task["model"] = runner.folder("Llama 134M")
    sides = [
        side_of("Python", task, "The whole model", sharded=False),
        side_of("Python", task, "zeroshard at stage 3", sharded=True),
    ]
    yield Table("Generate 64 tokens, Llama 134M", runner.time(sides, FAST_MALLOC))


def trainers(runner: Runner) -> Iterator[Table]:
    task: Json = {"script": "trainers.py", "model": _SMOL_LM, "steps": WARM_UP_STEPS + 2}
    # TRL's default is bf16, in which a CPU that lacks it spends all its time on products.
    bf16 = runner.options.device != "cpu" or "bf16" in Path("/proc/cpuinfo").read_text()
    for work in ("SFT", "DPO"):
        each = {**task, "work": work, "config": config_of(bf16=bf16)}
        sides = [side_of("Python", each, "zeroshard")]
        sides += [side_of("with config", each, "zeroshard with DeepSpeed's config")] * bf16
        sides += [side_of(name, each) for name in ("FSDP2", "DeepSpeed")]
        runner.weigh(runner.time(sides, FAST_MALLOC))
        yield Table(f"TRL's {work} step in {'bf16' if bf16 else 'fp32'}, SmolLM2-135M", sides)
    each = {**task, "work": "Trainer", "steps": WARM_UP_STEPS + 6}
    sides = [side_of("loop", each, "PyTorch's own loop"), side_of("Python", each, "The Trainer")]
    yield Table("Stage 3 step in fp32, SmolLM2-135M", runner.time(sides, FAST_MALLOC))


def stages(runner: Runner) -> Iterator[Table]:
    task = _gpt2_steps(runner, 5)
    ddp = runner.time([side_of("DDP", task)], FAST_MALLOC)
    for stage in (0, 1, 2):
        pair = [side_of(name, task, config=config_of(stage)) for name in ("zeroshard", "DeepSpeed")]
        sides = runner.time(pair, FAST_MALLOC) + ddp
        yield Table(f"Stage {stage} step, GPT-2 124M", sides, agreement(sides))


def small_step(runner: Runner) -> Iterator[Table]:
    task = {**steps_of(runner.folder("GPT-2 tiny"), 4, 256, 25), "warm_mib": 0}
    gloo = side_of("zeroshard", task, "zeroshard over Gloo")
    gloo.env = {"ZEROSHARD_BACKEND": "gloo"}
    peers = [side_of(name, task) for name in ("DDP", "FSDP2", "DeepSpeed")]
    sides = runner.time([side_of("zeroshard", task), gloo, *peers], FAST_MALLOC)
    yield Table(
        "Stage 3 step, 2 layers of width 128, 4 x 256 tokens a rank", sides, agreement(sides)
    )
    yield _floor(runner, task, 4 if runner.options.small else 80)


def _bandwidth(runner: Runner, kernels: tuple[str, ...], size: int) -> Table:
    size = 1 << 16 if runner.options.small else size
    sides = [side_of("kernel", {"work": name, "bytes": size}, name) for name in kernels]
    runner.time(sides, FAST_MALLOC)
    note = f"In the first row, a rank moves {size / sides[0].median / 1e9:.1f} GB a second."
    return Table(f"Reading and writing {size / 2**30:.2g} GiB on each rank", sides, note)


def update(runner: Runner) -> Iterator[Table]:
    # A CPU reads each line that it writes, so a copy reaches less bandwidth than a pass in place.
    yield _bandwidth(
        runner, ("multiply in place", "copy", "Adam in fp32", "Adam for bf16"), 1 << 30
    )


def checkpoint(runner: Runner) -> Iterator[Table]:
    folder = runner.scratch / "saved"
    task = {**steps_of(runner.config_file("GPT-2 124M"), 1, 8, 1), "folder": folder}

    def pair(work: str, floor: str) -> list[Side]:
        steps = 1 if work == "save" else 0  # A job resumes into a new engine.
        return [
            side_of("zeroshard", task, work=work, steps=steps),
            side_of("bytes", task, floor, work=work),
        ]

    sides = pair("save", "Floor: write and fsync")
    sides[0].prepare = lambda: shutil.rmtree(folder, ignore_errors=True)
    yield Table("Save GPT-2 124M with its optimizer", runner.time(sides, FAST_MALLOC))
    sides = pair("resume", "Floor: read")
    for side in sides:
        side.prepare = lambda: drop_from_cache(folder)
    yield Table("Load that checkpoint from disk", runner.time(sides, FAST_MALLOC))
    sides = pair("resume", "Floor: read")
    for side in sides:
        side.prepare = partial(read_into_cache, folder)
    yield Table("Load it from the page cache", runner.time(sides, FAST_MALLOC))


def consolidate(runner: Runner) -> Iterator[Table]:
    out = runner.scratch / "out.safetensors"
    task = {"work": "consolidate", "folder": out}
    sides = [
        side_of("zeroshard", task, model=runner.checkpoint("GPT-2 774M")),
        side_of(
            "bytes", task, "Floor: `cp`", model=runner.folder("GPT-2 774M") / "model.safetensors"
        ),
    ]

    def prepare(source: Path) -> None:
        out.unlink(missing_ok=True)
        read_into_cache(source)

    for side in sides:
        side.ranks, side.prepare = 1, partial(prepare, side.task["model"])
    yield Table("Consolidate GPT-2 774M", runner.time(sides, LEAN_MALLOC))


def export(runner: Runner) -> Iterator[Table]:
    folder = runner.scratch / "exported"
    for model in ("Llama 1.1B", "Llama 1.1B in 10 times the tensors"):
        task = {"work": "export", "model": runner.config_file(model), "folder": folder}
        task["frameworks"] = "hf_frameworks"
        sides = [side_of("Python", task, "zeroshard"), side_of("stock", task, "The whole model")]
        sides[1].ranks = 1
        for side in sides:
            side.prepare = lambda: shutil.rmtree(folder, ignore_errors=True)
        shape = runner.shape(model)
        note = f"The largest tensor has {4 * shape['vocab_size'] * shape['hidden_size'] >> 20} MiB."
        yield Table(f"save_pretrained and sync, {model}", runner.time(sides, LEAN_MALLOC), note)


def scaling(runner: Runner) -> Iterator[Table]:
    for models in (("13M parameters", "126M parameters"), ("1,000 tensors", "10,000 tensors")):
        for work, title in (("init", "Random init"), ("step", "A step"), ("save", "Saving")):
            sides = []
            for model in models:
                task = steps_of(runner.config_file(model), 1, 32, 5 if work == "step" else 1)
                folder = runner.scratch / "scaling"
                sides.append(
                    side_of("zeroshard", task, model, work=work, folder=folder, warm_mib=1500)
                )
            yield Table(f"{title}, at ten times the size", runner.time(sides, LEAN_MALLOC))


def gpu_init(runner: Runner) -> Iterator[Table]:
    task = {"work": "init", "model": runner.config_file("Llama 8B"), "config": config_of(bf16=True)}
    sides = [side_of(name, task) for name in ("zeroshard", "FSDP2")]
    yield Table("Random init, Llama 8B, bf16", runner.time(sides, LEAN_MALLOC))


def _throughput(runner: Runner, model: str, side: Side) -> str:
    shape, length = runner.shape(model), side.task["length"]
    attention = 12 * shape["num_hidden_layers"] * shape["hidden_size"] * length
    rate = side.task["batch"] * length / side.median
    use = rate * (6 * runner.parameters(model) + attention) / _H100_BF16_FLOPS
    return f"{side.name}: {rate:.0f} tokens a second a rank, MFU {use:.1%} of an H100 SXM."


def gpu_step(runner: Runner) -> Iterator[Table]:
    length = 32 if runner.options.small else 2048
    task = {**steps_of(runner.folder("Llama 1B"), 4, length, 8), "config": config_of(bf16=True)}
    sides = runner.time([side_of(name, task) for name in ("zeroshard", "FSDP2")], LEAN_MALLOC)
    notes = [agreement(sides), *(_throughput(runner, "Llama 1B", side) for side in sides)]
    yield Table(f"Step, Llama 1B, bf16, 4 x {length} tokens a rank", sides, " ".join(notes))


def gpu_kernels(runner: Runner) -> Iterator[Table]:
    tables = ("Adam in fp32", "Adam for bf16", "8-bit Adam", "squares", "convert", "NF4 decode")
    layers = ("RoPE", "SwiGLU", "SwiGLU backward", "log-sum-exp", "logit gradient")
    yield _bandwidth(runner, ("copy", *tables, "random fill", *layers), 4 << 30)


def gpu_offload(runner: Runner) -> Iterator[Table]:
    length = 32 if runner.options.small else 2048
    config = config_of(bf16=True, offload_optimizer={"device": "cpu"})
    task = steps_of(runner.config_file("Llama 1B"), 4, length, 4)
    sides = runner.time([side_of("zeroshard", task, config=config)], LEAN_MALLOC)
    title = f"Step, Llama 1B, bf16, optimizer offload, 4 x {length} tokens a rank"
    yield Table(title, sides, _throughput(runner, "Llama 1B", sides[0]))


Work = Callable[[Runner], Iterator[Table]]
CPU_WORKS: tuple[Work, ...] = (
    init,
    load,
    step,
    step_variants,
    python,
    loop,
    muon,
    uneven,
    trainers,
    stages,
    small_step,
    update,
    checkpoint,
    consolidate,
    export,
    scaling,
    *LARGE_WORKS,
    *EXPERT_WORKS,
    *TRANSFORMERS_WORKS,
)
GPU_WORKS: tuple[Work, ...] = (gpu_init, gpu_step, gpu_kernels, gpu_offload)
