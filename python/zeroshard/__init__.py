"""ZeRO for any PyTorch model.

A model that is built or loaded inside a `ZeroInit` scope comes out sharded over the job's ranks,
and an `Optimizer` or an `Engine` trains it. The names are those of the C++ library, which does all
the work.

A call is *collective* if every rank must make it, in the same order as its other collective calls.
"""

from . import _version  # isort: skip  (This check must run before the extension is loaded.)
from . import _compile, _functions, _job, _saved_tensors, _scope, _tensor_methods
from ._checkpoints import (
    LoadedCheckpoint,
    LoadReport,
    consolidate,
    full_tensors,
    inspect_checkpoint,
    list_checkpoints,
    load_weights,
    read_model_config,
    save_checkpoint,
    save_weights,
)
from ._config import AutoValues, Config
from ._engine import Engine
from ._engine_types import DiskStats, EngineStats, ParameterGroup, StepResult, StepTimes
from ._error import Error
from ._job import Mesh, device, rank, world_size
from ._lora import add_lora, load_lora
from ._optimizer import Optimizer
from ._parameters import (
    GatheredParameters,
    KeepWeights,
    ShardInfo,
    hold_weights,
    info,
    local_shard,
    shard,
)
from ._scope import ZeroInit

__version__: str = _version.VERSION

__all__ = [
    "AutoValues",
    "Config",
    "DiskStats",
    "Engine",
    "EngineStats",
    "Error",
    "GatheredParameters",
    "KeepWeights",
    "LoadReport",
    "LoadedCheckpoint",
    "Mesh",
    "Optimizer",
    "ParameterGroup",
    "ShardInfo",
    "StepResult",
    "StepTimes",
    "ZeroInit",
    "add_lora",
    "consolidate",
    "device",
    "full_tensors",
    "hold_weights",
    "info",
    "inspect_checkpoint",
    "list_checkpoints",
    "load_lora",
    "load_weights",
    "local_shard",
    "rank",
    "read_model_config",
    "save_checkpoint",
    "save_weights",
    "shard",
    "world_size",
]

_compile.install()
_functions.install()
_job.install()
_saved_tensors.install()
_scope.install()
_tensor_methods.install()
