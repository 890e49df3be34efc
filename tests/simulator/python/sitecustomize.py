"""Gives a Python program the simulated GPUs. `tools/dev simulate` puts this file on its path."""

import ctypes
import sys


def complete_torch_cuda():
    """PyTorch's CPU build lacks these parts of `torch.cuda`, which models and checkpointing use."""
    import torch

    native, cuda = torch._C, torch.cuda
    cuda._initialized = True
    native._cuda_getDevice = native._accelerator_getDeviceIndex
    cuda._exchange_device = native._accelerator_exchangeDevice
    cuda._maybe_exchange_device = native._accelerator_maybeExchangeDevice
    gpus = range(native._accelerator_hooks_device_count())
    cuda.default_generators = tuple(map(native._accelerator_getDefaultGenerator, gpus))
    cuda.get_device_capability = lambda device=None: (9, 0)


class ImportWatcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch._C":
            # LibTorch is loaded by now, and has not yet looked for its CUDA hooks.
            ctypes.CDLL(None).zeroshard_cuda_library()
        elif name == "zeroshard":
            complete_torch_cuda()


sys.meta_path.insert(0, ImportWatcher)
