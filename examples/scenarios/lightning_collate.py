"""Trains in 16 bits at stage 3 under Lightning, and collates the checkpoint into one file.

python lightning_collate.py FOLDER
"""

import sys
from pathlib import Path

import lightning
import torch

import zeroshard as zs
from zeroshard.lightning import ZeroShardStrategy


class Autoencoder(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential()

    def configure_model(self) -> None:
        """Runs in a scope, so the layers are born sharded."""
        if not self.layers:
            width = self.hparams.width
            self.layers.extend([torch.nn.Linear(5, width), torch.nn.Linear(width, 5)])

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.layers(batch) - batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


folder = Path(sys.argv[1])
trainer = lightning.Trainer(
    strategy=ZeroShardStrategy(stage=3),
    devices=2,
    precision="bf16-true",
    max_epochs=2,
    default_root_dir=folder,
    logger=False,
)
trainer.fit(Autoencoder(7), torch.utils.data.DataLoader(torch.randn(16, 5), batch_size=4))
trainer.save_checkpoint(folder / "sharded.ckpt")

if trainer.is_global_zero:
    # The same as `zeroshard consolidate sharded.ckpt whole.ckpt --nested`.
    zs.consolidate(folder / "sharded.ckpt", folder / "whole.ckpt", nested=True)
    model = Autoencoder.load_from_checkpoint(folder / "whole.ckpt")
    print(f"The file has a model of width {model.hparams.width} in {model.layers[0].weight.dtype}")
