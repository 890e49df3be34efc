"""Gives a Python program the simulated GPUs. `tools/dev simulate` puts this file on its path."""

import ctypes
import sys


class ImportWatcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch._C":
            # LibTorch is loaded by now, and has not yet looked for its CUDA hooks.
            ctypes.CDLL(None).zeroshard_cuda_library()
        elif name == "zeroshard":
            import torch

            # PyTorch's CPU build would refuse to initialize its own CUDA module.
            torch.cuda._initialized = True
            # transformers chooses its kernels for experts by the GPU's generation.
            torch.cuda.get_device_capability = lambda device=None: (9, 0)


sys.meta_path.insert(0, ImportWatcher)
