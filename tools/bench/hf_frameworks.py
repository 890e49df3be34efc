"""Each side's fastest way to build, load and train transformers' own models."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from frameworks import Ddp, DeepSpeed, Fsdp2, Json, Plain, Update


def from_config(config: Json) -> Any:
    parsed = transformers.AutoConfig.for_model(**config, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(parsed)


def _from_pretrained(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False).train()


class Stock(Plain):
    build = staticmethod(from_config)


class HfDdp(Ddp):
    build = staticmethod(from_config)

    def load(self, shape: Json, folder: Path) -> Any:
        return _from_pretrained(folder)


class HfFsdp2(Fsdp2):
    build = staticmethod(from_config)

    def blocks(self, model: Any) -> list[Any]:
        return [each for each in model.modules() if type(each).__name__ in model._no_split_modules]

    def initialize(self, shape: Json) -> Any:
        model = self.allocate(shape)
        # Building on the meta device may have marked the modules as initialized.
        for module in model.modules():
            model._init_weights(module)
        return model

    def load(self, shape: Json, folder: Path) -> Any:
        return self.shard(_from_pretrained(folder))


class HfDeepSpeed(DeepSpeed):
    def __init__(self, config: Json, trains: bool) -> None:
        super().__init__(config, trains)
        # transformers uses zero.Init for as long as this object lives.
        self.switch = transformers.integrations.HfDeepSpeedConfig(config)

    def initialize(self, shape: Json) -> Any:
        return from_config(shape)

    def load(self, shape: Json, folder: Path) -> Any:
        return _from_pretrained(folder)


class Zeroshard(Plain):
    def __init__(self, config: Json, trains: bool) -> None:
        import zeroshard

        super().__init__(config, trains)
        self.zs = zeroshard

    def initialize(self, shape: Json) -> Any:
        with self.zs.ZeroInit(self.config):
            model = from_config(shape)
        self.zs.shard(model)
        return model

    def load(self, shape: Json, folder: Path) -> Any:
        with self.zs.ZeroInit(self.config):
            return _from_pretrained(folder)

    def for_training(self, model: Any) -> tuple[Any, Update]:
        engine = self.zs.Engine(model, self.config)

        def update(loss: torch.Tensor) -> None:
            engine.backward(loss)
            engine.step()

        return model, update


class Loop(Zeroshard):
    """PyTorch's own loop, with the stock clipping."""

    for_training = Plain.for_training

    def optimizer(self, model: Any) -> Any:
        return self.zs.Optimizer(
            model, super().optimizer(model), {**self.config, "gradient_clipping": 0}
        )


def _muon_and_adam(model: Any) -> list[Any]:
    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in list(named) if ".h." in name and named[name].dim() == 2]
    return [torch.optim.Muon(matrices), torch.optim.AdamW(named.values(), 1e-4, fused=True)]


def _update_with(optimizers: list[Any]) -> Update:
    def update(loss: torch.Tensor) -> None:
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return update


class Muon(Zeroshard):
    def for_training(self, model: Any) -> tuple[Any, Update]:
        return model, _update_with([self.zs.Optimizer(model, _muon_and_adam(model))])


class DdpMuon(HfDdp):
    def for_training(self, model: Any) -> tuple[Any, Update]:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return wrapped, _update_with(_muon_and_adam(model))


def _equalize_adapters(model: Any) -> None:
    """Gives both sides' adapters the same first values."""
    draw = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=draw) / 100)


class Qlora(Zeroshard):
    def load(self, shape: Json, folder: Path) -> Any:
        with self.zs.ZeroInit({**self.config, "zeroshard": {"quantize_frozen": "nf4"}}):
            model = _from_pretrained(folder)
        self.zs.add_lora(model, 8, alpha=16)
        _equalize_adapters(model)
        return model


class Peft(Plain):
    build = staticmethod(from_config)

    def load(self, shape: Json, folder: Path) -> Any:
        import peft

        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=nf4, device_map="cpu", use_cache=False
        )
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        )
        _equalize_adapters(model)
        return model.train()

    def optimizer(self, model: Any) -> Any:
        trained = [each for each in model.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, **self.config["optimizer"]["params"], fused=True)


FRAMEWORKS: dict[str, type[Plain]] = {
    "Python": Zeroshard,
    "loop": Loop,
    "Muon": Muon,
    "DDP with Muon": DdpMuon,
    "QLoRA": Qlora,
    "PEFT": Peft,
    "stock": Stock,
    "DDP": HfDdp,
    "FSDP2": HfFsdp2,
    "DeepSpeed": HfDeepSpeed,
}
