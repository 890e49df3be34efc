"""`deepspeed.runtime.zero.offload_config`."""

import enum


class OffloadDeviceEnum(str, enum.Enum):
    """The values of an offload section's `device`."""

    none = "none"
    cpu = "cpu"
    nvme = "nvme"
