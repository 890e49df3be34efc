"""The package's own names, and what PyTorch's and transformers' calls do with sharded models."""

import copy
import inspect
import io
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import families
import pytest
import torch
import transformers
import twin
from torch import nn

import zeroshard as zs
import zeroshard.hf


def sharded(build, stage=3):
    torch.manual_seed(0)
    with zs.ZeroInit(twin.config(stage)):
        return build()


def test_every_public_name_has_a_docstring():
    for name in zs.__all__:
        value = getattr(zs, name)
        methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        assert value.__doc__, name
        own = [(key, each) for key, each in methods if each.__module__.startswith("zeroshard")]
        assert [key for key, each in own if key[0] != "_" and not each.__doc__] == []


def describe_shards():
    with zs.ZeroInit():
        first = nn.Linear(5, 7)
        with zs.ZeroInit.Pause():
            plain = nn.Linear(5, 7)
        with zs.ZeroInit(dtype=torch.bfloat16):
            second = nn.Linear(5, 7)
    assert zs.info(plain.weight) is None
    assert second.weight.dtype == torch.bfloat16
    ids = [zs.info(each).id for each in (*first.parameters(), *second.parameters())]
    assert ids == sorted(set(ids))
    shard, own = zs.info(first.weight), zs.local_shard(first.weight)
    assert sum(zs.Mesh().all_gather(torch.tensor(shard.numel))) == 35
    with zs.GatheredParameters(first):
        assert torch.equal(own, first.weight.flatten()[shard.offset :][: shard.numel])
    with zs.GatheredParameters(first.bias, source_rank=1), torch.no_grad():
        first.bias.fill_(zs.rank())
    with pytest.raises(KeyError), zs.GatheredParameters(first.bias, 1), torch.no_grad():
        first.bias.fill_(9)
        raise KeyError
    with zs.GatheredParameters(first.bias):
        assert first.bias.tolist() == [1] * 7


@pytest.mark.gpu
def test_scopes_nest_and_guards_write(ranks):
    ranks(3, describe_shards)


def use_a_sharded_model(folder):
    model = sharded(families.llama)
    with zs.Engine(model, twin.config(3)) as engine:
        plain = twin.plain_copy(families.llama, model)
        assert str(model) == str(plain)
        weight = model.lm_head.weight
        assert "sharded" in repr(weight) and "(53, 20)" in repr(weight)
        prompt = torch.tensor([[5, 6, 7]], device=zs.device())
        options = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
        if zs.rank() == 1:
            expected = plain.state_dict()
            assert weight.tolist() == weight.detach().numpy().tolist() == weight.clone().tolist()
            torch.save(model.state_dict(), stream := io.BytesIO())
            torch.testing.assert_close(torch.load(io.BytesIO(stream.getvalue())), expected)
        assert torch.equal(copy.deepcopy(model).lm_head.weight, plain.lm_head.weight)
        twin.train_beside(engine, model, plain, families.text)
        zeroshard.hf.save_pretrained(model, folder)
        zeroshard.hf.save_pretrained(model, folder)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(saved.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


def test_a_sharded_model_generates_prints_and_saves(ranks, tmp_path):
    ranks(2, use_a_sharded_model, tmp_path)


def generate_different_lengths():
    model = sharded(families.llama).eval()
    plain = twin.plain_copy(families.llama, model)
    prompt = torch.tensor([[5, 6 + zs.rank()]])
    options = {"max_new_tokens": 2 + 3 * zs.rank(), "do_sample": False}
    with zs.GatheredParameters(model):
        assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))


def test_ranks_generate_different_lengths_inside_a_guard(ranks):
    ranks(2, generate_different_lengths)


def plug_in_an_optimizer(folder):
    def start():
        model = sharded(families.llama)
        make = lambda group: torch.optim.RMSprop(group.parameters, lr=1e-3, eps=1e-3)  # noqa: E731
        automatic = zs.AutoValues(learning_rate=1e-3)
        return model, zs.Engine(model, zs.Config(), optimizer=make, automatic=automatic)

    model, engine = start()
    plain = twin.plain_copy(families.llama, model)
    optimizer = torch.optim.RMSprop(plain.parameters(), lr=1e-3, eps=1e-3)
    twin.train_beside(engine, model, plain, families.text, optimizer=optimizer)
    engine.save_checkpoint(folder, user_state={"epoch": 3})
    model, engine = start()
    loaded = engine.load_checkpoint(folder)
    assert (loaded.steps, loaded.user_state) == (5, {"epoch": 3})
    twin.train_beside(engine, model, plain, families.text, optimizer=optimizer)


@pytest.mark.gpu
def test_an_optimizer_of_torch_optim_trains_and_resumes(ranks, tmp_path):
    ranks(2, plug_in_an_optimizer, tmp_path)


def make_mistakes(folder):
    with pytest.raises(zs.Error, match=r"zero_optimization\.stage"):
        zs.Config({"zero_optimization": {"stage": 7}})
    with pytest.raises(zs.Error, match=r"missing\.json"):
        zs.ZeroInit(folder / "missing.json")
    with pytest.raises(zs.Error, match="gradient_clipping"):
        zs.Config({"gradient_clipping": float("nan")})
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        zs.Engine([], twin.config(3))
    model = sharded(lambda: nn.Linear(5, 7))
    engine = zs.Engine(model, twin.config(3), schedule=lambda updates: 1 / (1 - updates))
    with pytest.raises(zs.Error, match="nowhere"):
        engine.load_checkpoint(folder / "nowhere")
    engine.backward(model(torch.ones(5)).sum())
    assert "sharded gradient" in repr(model.weight.grad)
    assert torch.equal(engine.gradient(model.bias), torch.ones(7))
    engine.step()
    engine.backward(model(torch.ones(5)).sum())
    with pytest.raises(ZeroDivisionError):
        engine.step()
    engine.close()
    with pytest.raises(zs.Error, match="closed"):
        engine.step()


def test_mistakes_raise_errors_that_name_them(ranks, tmp_path):
    ranks(2, make_mistakes, tmp_path)


def test_a_config_file_as_people_save_it(tmp_path):
    path = tmp_path / "réglages.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n// A comment\r\n"Gradient_Clipping": 5e-1,\r\n}')
    assert zs._config.read_dict(zs.Config(path)) == {"gradient_clipping": 0.5}


def count_while_waiting():
    ticks = []
    mesh = zs.Mesh()
    mesh.any(False)
    if zs.rank() == 1:
        mesh.any(time.sleep(1))
        return
    threading.Thread(target=lambda: [ticks.append(time.sleep(0.01)) for _ in range(20)]).start()
    mesh.any(False)
    assert len(ticks) == 20


def test_other_threads_run_while_a_rank_waits(ranks):
    ranks(2, count_while_waiting)


def test_another_pytorch_is_refused_at_import():
    script = "import torch; torch.__version__ = '2.0.1'; import zeroshard"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: zeroshard was built against PyTorch" in done.stderr
    assert "but this is PyTorch 2.0.1" in done.stderr


def resume_and_save(source, target):
    with zs.ZeroInit():
        model = transformers.AutoModelForCausalLM.from_pretrained(source / "model")
    with zs.Engine(model, {"optimizer": {"type": "AdamW"}}) as engine:
        loaded = engine.load_checkpoint(source / "run")
        assert loaded.steps == 3
        assert engine.optimizer_state(model.lm_head.weight)["exp_avg"].abs().sum() > 0
        text = zs.read_model_config(source / "run")
        engine.save_checkpoint(target, user_state=loaded.user_state, model_config=text)


@pytest.mark.full
def test_checkpoints_pass_between_the_languages(ranks, tmp_path):
    def command(*words):
        line = [sys.executable, "-m", "zeroshard", *map(str, words)]
        subprocess.run(line, check=True, timeout=300, env={**os.environ, "OMP_NUM_THREADS": "1"})

    text = Path(__file__).parents[2] / "LICENSE"
    train = ("train", "-n", 2, "--model", "llama-tiny", "--seq-len", 16, "--data", text)
    command(*train, "--steps", 3, "--out", tmp_path / "run")
    zs.consolidate(tmp_path / "run", tmp_path / "model")
    ranks(3, resume_and_save, tmp_path, tmp_path / "from-python")
    for name in ("run", "from-python"):
        command(*train, "--steps", 5, "--resume", "--out", tmp_path / name)
        zs.consolidate(tmp_path / name, tmp_path / f"{name}.pt")
    weights = [torch.load(tmp_path / f"{name}.pt") for name in ("run", "from-python")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
