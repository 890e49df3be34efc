"""Gives a Python program the simulated GPUs. `tools/dev simulate` puts this file on its path."""

import ctypes
import importlib
import importlib.machinery
import sys


class CompletingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        importlib.import_module("simulated_torch").install()


class ImportWatcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch._C":
            # LibTorch is loaded by now, and has not yet looked for its CUDA hooks.
            ctypes.CDLL(None).zeroshard_cuda_library()
        if name == "torch" and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.loader = CompletingLoader(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, ImportWatcher)
