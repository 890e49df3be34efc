"""`deepspeed.runtime.zero`."""

from . import offload_config, partition_parameters

__all__ = ["offload_config", "partition_parameters"]
