"""Refuses a PyTorch other than the one that the extension was built against."""

import torch

from ._build import TORCH, VERSION

__all__ = ["VERSION"]


def _describe(version: str, cuda: str, commit: str) -> str:
    return f"PyTorch {version} ({'no CUDA' if cuda == 'None' else f'CUDA {cuda}'}, {commit[:9]})"


_installed = (str(torch.__version__), str(torch.version.cuda), str(torch.version.git_version))
if _installed != TORCH:
    raise ImportError(
        f"zeroshard was built against {_describe(*TORCH)}, but this is {_describe(*_installed)}. "
        "Build it again in this environment, with "
        "`pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir SOURCE`."
    )
