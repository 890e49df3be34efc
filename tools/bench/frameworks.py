"""Each peer's fastest way to build, load and train a model."""

from __future__ import annotations

import itertools
import json
import mmap
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measure import DEVICE
from peer_models import build, no_initializers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

Json = dict[str, Any]
Update = Callable[[Any], None]  # Takes the loss of each micro-batch in turn.


def _mapped_weights(folder: Path) -> Json:
    """Views of fp32 safetensors files. A GPU host may lack the package that reads them."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = 8 + struct.unpack_from("<Q", data)[0]
        payload = torch.frombuffer(data, dtype=torch.uint8, offset=start)
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                own = payload[slice(*entry["data_offsets"])]
                tensors[name] = own.view(torch.float32).view(entry["shape"])
    return tensors


class Plain:
    """Whole models side by side, with no communication."""

    build = staticmethod(build)

    def __init__(self, config: Json, trains: bool) -> None:
        self.config, self.trains = config, trains
        self.dtype = torch.bfloat16 if config["bf16"]["enabled"] else torch.float32

    def initialize(self, shape: Json) -> Any:
        with torch.device(DEVICE):
            return self.build(shape)

    def load(self, shape: Json, folder: Path) -> Any:
        with no_initializers():
            model = self.initialize(shape)
        model.load_state_dict(_mapped_weights(folder))
        return model

    def optimizer(self, model: Any) -> Any:
        settings = self.config["optimizer"]["params"]
        return torch.optim.AdamW(model.parameters(), **settings, fused=True)

    def for_training(self, model: Any) -> tuple[Any, Update]:
        optimizer = self.optimizer(model)
        micro_batches = self.config.get("gradient_accumulation_steps", 1)
        calls = itertools.count(1)

        def update(loss: Any) -> None:
            (loss / micro_batches).backward()
            if next(calls) % micro_batches != 0:
                return
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.config["gradient_clipping"])
            optimizer.step()
            optimizer.zero_grad()

        return model, update


class Ddp(Plain):
    def for_training(self, model: Any) -> tuple[Any, Update]:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return super().for_training(wrapped)


class Fsdp2(Plain):
    def blocks(self, model: Any) -> list[Any]:
        return list(model.blocks())

    def shard(self, model: Any) -> Any:
        mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
        for module in (*self.blocks(model), model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=self.dtype))
        return model

    def allocate(self, shape: Json) -> Any:
        with torch.device("meta"), no_initializers():
            model = self.build(shape).to(torch.float32 if self.trains else self.dtype)
        return self.shard(model).to_empty(device=DEVICE)

    def initialize(self, shape: Json) -> Any:
        model = self.allocate(shape)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        return model

    def load(self, shape: Json, folder: Path) -> Any:
        model = self.allocate(shape)
        weights = dict(model.named_parameters())
        if self.trains:
            whole = _mapped_weights(folder)
            for name, parameter in weights.items():
                own = whole[name].chunk(dist.get_world_size())[dist.get_rank()]
                parameter.to_local().detach().copy_(own)
        else:
            dcp.load(weights, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
        return model


class DeepSpeed(Plain):
    def __init__(self, config: Json, trains: bool) -> None:
        import deepspeed

        super().__init__(config, trains)
        self.deepspeed = deepspeed
        self.sharded = config["zero_optimization"]["stage"] == 3
        # Without it, gathers over Gloo give wrong weights.
        config["zero_optimization"]["stage3_allgather_sequential"] = DEVICE == "cpu"

    def initialize(self, shape: Json) -> Any:
        with self.deepspeed.zero.Init(config_dict_or_path=self.config, enabled=self.sharded):
            return build(shape)

    def load(self, shape: Json, folder: Path) -> Any:
        if not self.sharded:
            return super().load(shape, folder)
        with no_initializers():
            model = self.initialize(shape)
        whole = _mapped_weights(folder)
        for name, parameter in model.named_parameters():
            with self.deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                if dist.get_rank() == 0:
                    parameter.data.copy_(whole[name])
        return model

    def for_training(self, model: Any) -> tuple[Any, Update]:
        config = {key: value for key, value in self.config.items() if key != "optimizer"}
        engine = self.deepspeed.initialize(
            model=model, optimizer=self.optimizer(model), config=config
        )[0]

        def update(loss: Any) -> None:
            engine.backward(loss)
            engine.step()

        return engine, update


FRAMEWORKS: dict[str, type[Plain]] = {"DDP": Ddp, "FSDP2": Fsdp2, "DeepSpeed": DeepSpeed}
