"""ZeroShardStrategy beside Lightning's DDP."""

import gc
import weakref

import lightning
import pytest
import torch
from conftest import SIMULATED
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import zeroshard as zs
from zeroshard.lightning import ZeroShardStrategy

full = pytest.mark.full


def layers(width):
    network = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 5))
    for parameter in network.parameters():
        values = torch.arange(parameter.numel()).float().square().sin().view(parameter.shape)
        parameter.data.copy_(values / 2)
    return network


class Model(lightning.LightningModule):
    def __init__(self, width, name="tiny"):
        super().__init__()
        self.save_hyperparameters()
        self.network, self.losses = None, []

    def configure_model(self):
        self.network = self.network or layers(self.hparams.width)

    def training_step(self, batch, index):
        loss = (self.network(batch) - batch).square().mean()
        self.losses.append(self.all_gather(loss.detach()).mean().item())
        return loss

    def test_step(self, batch, index):
        self.log("error", (self.network(batch) - batch).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-4)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Adversaries(Model):
    """Its two optimizers take turns."""

    def __init__(self, width):
        super().__init__(width)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for sign, optimizer in zip((1, -1), self.optimizers()):
            with optimizer.toggle_model():
                self.manual_backward(sign * super().training_step(batch, index))
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        first, _, second = self.network
        return torch.optim.AdamW(first.parameters()), torch.optim.RMSprop(second.parameters(), 1e-3)


def make_trainer(folder, stage, world, **options):
    environment = {"cluster_environment": TorchElasticEnvironment()} if world > 1 else {}
    is_ours = stage is not None
    ddp = DDPStrategy(**environment, find_unused_parameters=True)
    return lightning.Trainer(
        strategy=ZeroShardStrategy(stage, **environment) if is_ours else ddp,
        accelerator="cuda" if SIMULATED and is_ours else "cpu",
        devices=world,
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_last=True)],
        use_distributed_sampler=False,
        **options,
    )


def fit(folder, stage, world, options, kind=Model, resume=None):
    trainer = make_trainer(folder, stage, world, **options)
    data = torch.randn(5, 6, 5, generator=torch.Generator().manual_seed(1))
    batches = DataLoader(data[:, trainer.global_rank :: world], batch_size=None)
    model = kind(7)
    trainer.fit(model, batches, ckpt_path=resume)
    assert ("sharded" in repr(model.network[0].weight)) == (stage == 3 and world > 1)
    (result,) = trainer.test(model, batches, verbose=False)
    (first,) = trainer.test(model, batches, resume or folder / "epoch=0.ckpt", verbose=False)
    return [*model.losses, result["error"], first["error"]]


CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}


def compare_files(folder, tolerance):
    zs.consolidate(folder / "ours/last.ckpt", folder / "whole.ckpt", nested=True)
    ours, stock = (
        Model.load_from_checkpoint(folder / n, "cpu") for n in ("whole.ckpt", "ddp/last.ckpt")
    )
    assert ours.hparams == stock.hparams == {"width": 7, "name": "tiny"}
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("stage", "options", "kind"),
    [
        pytest.param(3, CLIPPED, Model, id="3", marks=pytest.mark.gpu),
        pytest.param(3, {}, Adversaries, id="two-optimizers"),
        pytest.param(1, {**CLIPPED, "gradient_clip_algorithm": "value"}, Model, id="1", marks=full),
        pytest.param(2, CLIPPED, Model, id="2", marks=full),
        pytest.param(3, {"precision": "64-true"}, Model, id="fp64", marks=full),
    ],
)
def test_fit_and_test_give_ddps_results_across_a_resume(ranks, tmp_path, stage, options, kind):
    expected = ranks(2, fit, tmp_path / "ddp", None, 2, options, kind)
    found = ranks(2, fit, tmp_path / "ours", stage, 2, options, kind)
    assert found == pytest.approx(expected, abs=1e-5)
    if kind is Model:
        ranks(1, compare_files, tmp_path, 1e-5)
    world = 1 if SIMULATED else 3
    for source in ("ours", "ddp"):
        checkpoint = tmp_path / source / "epoch=0.ckpt"
        resumed = ranks(
            world, fit, tmp_path / f"{source}-2", stage, world, options, kind, checkpoint
        )
        assert resumed == pytest.approx(expected[len(expected) // 2 - 1 :], abs=1e-5)


@pytest.mark.parametrize(
    "precision",
    [
        "bf16-mixed",
        "bf16-true",
        pytest.param("16-true", marks=full),
        pytest.param("16-mixed", marks=[full, pytest.mark.gpu]),
    ],
)
def test_a_16_bit_run_stays_near_the_fp32_one(ranks, tmp_path, precision):
    expected = ranks(2, fit, tmp_path / "ddp", None, 2, {})
    found = ranks(2, fit, tmp_path / "ours", 3, 2, {"precision": precision})
    assert found != expected and found[0] == pytest.approx(expected[0], rel=2e-2)
    # Mixed fp16 skips its first steps, while its loss scale comes down.
    if precision != "16-mixed":
        assert found == pytest.approx(expected, rel=2e-2)
        ranks(1, compare_files, tmp_path, 1e-2)
    assert found[-2] < found[-1]


def build_and_drop(folder):
    trainer = make_trainer(folder, 3, 2)
    with trainer.init_module():
        model = Model(7)
        model.configure_model()
    assert all(map(zs.info, model.parameters()))
    batches = DataLoader(torch.ones(2, 5))
    trainer.fit(model, batches)
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    assert trainer.test(model, batches, folder / "weights.ckpt", verbose=False)
    alive = weakref.ref(model.network)
    del trainer, model
    for _ in range(2):
        gc.collect()
    assert alive() is None


def test_init_module_shards_and_a_dropped_trainer_is_freed(ranks, tmp_path):
    ranks(2, build_and_drop, tmp_path)
