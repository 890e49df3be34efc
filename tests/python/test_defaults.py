"""Ordinary programs that must be right, or get an error, with no special setting."""

import copy
import os
import resource
import signal
import threading
import time
from types import SimpleNamespace

import families
import pytest
import torch
import twin
from conftest import SIMULATED
from torch import nn

import zeroshard as zs


def train_in_an_open_scope():
    def build():
        model = families.recomputing(True)
        model.get_input_embeddings().requires_grad_(False)
        model.enable_input_require_grads()
        return model

    with zs.ZeroInit():
        model = build()
        with zs.ZeroInit.Pause():
            plain = twin.plain_copy(build, model)
        own = torch.full((3, 20), float(zs.rank()), requires_grad=True)
        with zs.Engine(model, twin.config(3)) as engine:
            twin.train_beside(engine, model, plain, families.text)
        assert zs.info(own) is None and own.tolist()[0][0] == zs.rank()


def test_activations_and_inputs_in_an_open_scope_stay_the_ranks_own(ranks):
    ranks(2, train_in_an_open_scope)


def make_what_would_be_wrong():
    with zs.ZeroInit():
        model = nn.Sequential(nn.Linear(5, 7))
    with pytest.raises(zs.Error, match="must be a function"):
        zs.Engine(model, {}, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(zs.Error, match="ParameterGroup"):
        zs.Engine(model, {}, groups=[{"params": model.parameters()}])
    zs.add_lora(model, rank=2)
    with pytest.raises(zs.Error, match="adapters"):
        copy.deepcopy(model)
    with zs.Engine(model, {}) as engine:
        engine.backward(model(torch.ones(5)).sum(), weight=2)
        with pytest.raises(zs.Error, match="Give a weight for every"):
            engine.backward(model(torch.ones(5)).sum())


def test_mistaken_arguments_and_copies_of_adapters_are_refused(ranks):
    ranks(2, make_what_would_be_wrong)


def unfreeze_too_late():
    config = {"zeroshard": {"quantize_frozen": "nf4"}}
    with zs.ZeroInit(config):
        model = nn.Sequential(nn.Linear(64, 5), nn.Linear(5, 7))
    zs.add_lora(model, rank=2, targets="1")
    model(torch.ones(64))
    with pytest.raises(zs.Error, match=r"0\.weight .* quantized"):
        zs.Engine(model.requires_grad_(False)[:1].requires_grad_(), config)


def test_a_weight_never_trains_from_its_rounded_values(ranks):
    ranks(2, unfreeze_too_late)


def fail_an_asynchronous_save(folder):
    engine = zs.Engine(nn.Linear(300, 300), {})
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    with pytest.raises(zs.Error, match="could not save"), engine:
        engine.save_checkpoint(folder, asynchronous=True)
    engine.close()


def test_closing_an_engine_raises_the_error_of_its_save(ranks, tmp_path):
    ranks(1, fail_an_asynchronous_save, tmp_path)


def handle_ctrl_c():
    signal.signal(signal.SIGINT, lambda *_: engine.request_stop())
    engine = zs.Engine(model := nn.Linear(5, 7), {})
    if zs.rank() == 0:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        time.sleep(3)
    engine.backward(model(torch.ones(5)).sum())
    assert engine.step().stop_requested


def test_a_programs_own_handler_decides_what_ctrl_c_does(ranks):
    ranks(2, handle_ctrl_c)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(5, 7), nn.GRU(7, 3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return SimpleNamespace(loss=self.gru(self.lstm(x)[0])[0].sum())


def train_recurrent_layers():
    usual = torch.backends.cudnn.is_acceptable
    # PyTorch's CUDA builds answer so, and then take the weights' pointers.
    torch.backends.cudnn.is_acceptable = lambda tensor: zs.info(tensor) is not None or usual(tensor)
    with zs.ZeroInit():
        model = Recurrent()
    zs.shard(model)
    if not SIMULATED:  # The simulator has no fused cells.
        plain = twin.plain_copy(Recurrent, model)
        with zs.Engine(model, twin.config(3)) as engine:
            twin.train_beside(
                engine, model, plain, lambda draw: {"x": torch.randn(4, 5, generator=draw)}
            )
    assert "sharded" in repr(model.lstm.weight_hh_l0)


@pytest.mark.gpu
def test_recurrent_layers_build_in_a_scope(ranks):
    ranks(2, train_recurrent_layers)


def draw_after(folder, resumes):
    assert not torch.cuda.is_initialized()
    torch.manual_seed(0)
    engine = zs.Engine(nn.Linear(5, 7), {})
    if resumes:
        engine.load_checkpoint(folder)
    else:
        torch.rand(9, device=zs.device())
        engine.save_checkpoint(folder)
    torch.cuda.init()  # As the first batch's `to` does.
    return torch.rand(3, device=zs.device()).tolist()


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="There is no GPU. Run `tools/dev python --simulate`.")
def test_a_resume_restores_the_gpus_random_state(ranks, tmp_path):
    assert ranks(1, draw_after, tmp_path, False) == ranks(1, draw_after, tmp_path, True)


def train_under_autocast():
    class Autocast(nn.Module):
        def __init__(self):
            super().__init__()
            self.llama = families.llama()

        def forward(self, **batch):
            with torch.autocast(zs.device().type, torch.bfloat16):
                return self.llama(**batch)

    with zs.ZeroInit():
        model = Autocast()
    plain = twin.plain_copy(Autocast, model)
    with zs.Engine(model, twin.config(3)) as engine:
        twin.train_beside(engine, model, plain, families.text, steps=1)


@pytest.mark.gpu
def test_autocast_gives_the_plain_models_gradients(ranks):
    ranks(2, train_under_autocast)
