import base64
import dataclasses
import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from conftest import free_port
from torch import nn

import zeroshard as zs
import zeroshard.deepspeed as deepspeed

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "stage3_allgather_sequential": True},
}


def run_script(package, folder):
    torchrun = ("torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    script = Path(__file__).with_name("deepspeed_script.py")
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, script, package, folder / package],
        env={**os.environ, "DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])


def test_one_script_gives_equal_results_under_both(tmp_path):
    expected, found = (run_script(each, tmp_path) for each in ("deepspeed", "zeroshard.deepspeed"))
    assert len(expected) == 8
    for part, values in expected.items():
        assert values and found[part] == pytest.approx(values, rel=1e-5, abs=1e-6), part


@dataclasses.dataclass
class Progress:
    folder: Path
    best: float


class Runs:
    def __reduce__(self):
        return os.system, ("true",)


def save_client_state(folder):
    config = {**CONFIG, "optimizer": {"type": "Adam"}}
    model = nn.Linear(2, 3)
    first = deepspeed.initialize(model=model, config=config)[0]
    engine = deepspeed.initialize(model=model, config=config)[0]
    with pytest.raises(zs.Error, match="closed"):
        first.save_checkpoint(folder)
    engine.backward(engine(torch.ones(2)).sum())
    state = {"random": numpy.random.get_state(), 3: [Progress(folder, numpy.float32(0.5))]}
    engine.save_checkpoint(folder, client_state=state)
    loaded = engine.load_checkpoint(folder)[1]
    assert loaded[3] == state[3] and (loaded["random"][1] == state["random"][1]).all()
    with pytest.raises(zs.Error, match=r"client_state\['a'\]\[0\] is a Runs"):
        engine.save_checkpoint(folder, client_state={"a": [Runs()]})
    for payload in (Runs(), {"__zeroshard__": ("object", ("subprocess", "Popen"), {})}):
        torch.save({"client": payload}, stream := io.BytesIO())
        forged = {"deepspeed": base64.b64encode(stream.getvalue()).decode()}
        engine.engine.save_checkpoint(folder, tag="forged", user_state=forged)
        with pytest.raises((zs.Error, pickle.UnpicklingError), match=r"system|Popen"):
            engine.load_checkpoint(folder)


def test_client_state_holds_objects_and_never_runs_code(ranks, tmp_path):
    ranks(2, save_client_state, tmp_path)


def ask_for_what_is_missing():
    config = {**CONFIG, "optimizer": {"type": "Adam"}}
    engine = deepspeed.initialize(model=nn.Linear(2, 3), config=config)[0]
    for call, name in (
        (lambda: deepspeed.PipelineModule, "PipelineModule"),
        (lambda: deepspeed.zero.TiledLinear, "TiledLinear"),
        (lambda: deepspeed.initialize(model=nn.Linear(2, 3), config=config, mpu=object()), "mpu"),
        (lambda: engine.offload_states, "offload_states"),
    ):
        with pytest.raises(zs.Error, match=f"does not support .*{name}"):
            call()
    assert not hasattr(nn.Linear(2, 3).weight, "ds_id")


def test_what_is_not_supported_says_so(ranks):
    ranks(1, ask_for_what_is_missing)


def train_a_part(given, folder):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage3_param_persistence_threshold": 0},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2}},
    }
    with deepspeed.zero.Init():
        body, head = model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
    values = torch.linspace(-1, 1, 35, device=zs.device()).view(7, 5)
    with deepspeed.zero.GatheredParameters(body.weight, modifier_rank=0):
        body.weight.data = values.clone()
    trained = torch.optim.AdamW(head.parameters()) if given == "optimizer" else head.parameters()
    engine = deepspeed.initialize(model=model, config=config, **{given: trained})[0]

    def train(steps):
        for _ in range(steps):
            engine.backward(engine(torch.ones(1, 5, device=engine.device)).square().sum())
            engine.step()
        return engine.engine.state_dict()

    start = train(0)
    train(3)
    engine.save_checkpoint(folder)
    end = train(2)
    engine.load_checkpoint(folder)
    torch.testing.assert_close(train(2), end, rtol=0, atol=0)
    assert torch.equal(end["0.weight"], values) and "sharded" in repr(head.weight)
    assert (end["1.weight"] != start["1.weight"]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("given", ["model_parameters", "optimizer"])
def test_what_is_left_out_never_moves_and_the_rest_resumes(ranks, tmp_path, given):
    ranks(2, train_a_part, given, tmp_path)
