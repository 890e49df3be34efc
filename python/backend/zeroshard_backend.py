"""The backend that pip calls. It installs the build's tools, and hands over to scikit-build-core.

The tools go into the checkout's ignored `.toolchain` folder, and never into the user's environment.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tools"))

from devtool import build, packages

_TOOLS = ("cmake>=4", "ninja", "libboost-headers=1.85", "xxhash", "indicators", "cli11")


def _scikit_build() -> Any:
    sys.path.insert(0, str(packages.python_library("scikit-build-core>=1,<2")))
    return importlib.import_module("scikit_build_core.build")


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        sys.exit(
            "zeroshard is built against the PyTorch that you use, and the build cannot see one. "
            "Install torch first, and then run `pip install --no-build-isolation .`"
        )


def _prepare_environment() -> None:
    _require_torch()
    import torch

    cuda = torch.version.cuda
    nvcc = build.nvcc_for(cuda) if cuda else None
    toolkit = build.toolkit_packages(cuda) if cuda and not nvcc else ()
    prefix = packages.conda_environment("pip", [*_TOOLS, *toolkit])
    os.environ["CMAKE_EXECUTABLE"] = str(prefix / "bin/cmake")
    os.environ["SKBUILD_CMAKE_DEFINE"] = ";".join(
        [
            f"CMAKE_MAKE_PROGRAM={prefix}/bin/ninja",
            f"Torch_DIR={torch.utils.cmake_prefix_path}/Torch",
            f"ZEROSHARD_HEADERS={prefix}/include",
        ]
    )
    # conda's PyTorch needs other packages of its environment, even from a virtual environment.
    prefixes = (os.environ.get("CMAKE_PREFIX_PATH"), sys.base_prefix)
    os.environ["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, prefixes))
    os.environ["PATH"] += f"{os.pathsep}{prefix}/bin"
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(build.jobs()))
    if cuda:
        os.environ["CUDACXX"] = nvcc or str(prefix / "bin/nvcc")
    if cuda and not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", build.CUDA_ARCHITECTURES)


def prepare_metadata_for_build_wheel(*arguments: Any, **options: Any) -> Any:
    _prepare_environment()
    return _scikit_build().prepare_metadata_for_build_wheel(*arguments, **options)


def build_wheel(*arguments: Any, **options: Any) -> Any:
    _prepare_environment()
    return _scikit_build().build_wheel(*arguments, **options)


def build_sdist(*arguments: Any, **options: Any) -> Any:
    return _scikit_build().build_sdist(*arguments, **options)
