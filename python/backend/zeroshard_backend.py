"""The backend that pip and uv call. It gets the build's tools, and hands over to scikit-build-core.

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

_SCIKIT_BUILD = "scikit-build-core>=1,<2"
_TOOLS = ("cmake>=4", "ninja", "libboost-headers=1.85", "xxhash", "indicators", "cli11")


def _prepend(variable: str, separator: str, *values: str) -> None:
    os.environ[variable] = separator.join(filter(None, [*values, os.environ.get(variable)]))


def _prepare_environment() -> None:
    """Installs the tools, and sets the variables that lead CMake to them and to PyTorch."""
    if importlib.util.find_spec("torch") is None:
        sys.exit(
            "zeroshard is built against the PyTorch that you use, and the build cannot see one. "
            "Install torch first, and then install zeroshard with --no-build-isolation."
        )
    import torch

    cuda = torch.version.cuda
    nvcc = build.nvcc_for(cuda) if cuda else None
    toolkit = build.toolkit_packages(cuda) if cuda and not nvcc else ()
    prefix = packages.conda_environment("pip", [*_TOOLS, *toolkit])
    # LibTorch is inside a wheel's package. conda's package links to the one in its environment.
    libtorch = Path(torch.utils.cmake_prefix_path).resolve().parents[1]
    defines = [
        f"CMAKE_MAKE_PROGRAM={prefix}/bin/ninja",
        f"Torch_DIR={libtorch}/share/cmake/Torch",
        f"ZEROSHARD_HEADERS={prefix}/include",
    ]
    if cuda:
        os.environ["CUDACXX"] = nvcc = nvcc or str(prefix / "bin/nvcc")
        # PyTorch's CMake files would take the first nvcc on PATH, and look for headers beside its
        # `bin`. A toolkit from conda is complete only in a folder such as targets/x86_64-linux.
        for inner in Path(nvcc).parents[1].glob("targets/*/bin/nvcc"):
            defines.append(f"CUDA_TOOLKIT_ROOT_DIR={inner.parents[1]}")
    # The user's own definitions come last, so they win.
    _prepend("SKBUILD_CMAKE_DEFINE", ";", *defines)
    _prepend("CMAKE_PREFIX_PATH", os.pathsep, str(libtorch))
    os.environ["CMAKE_EXECUTABLE"] = str(prefix / "bin/cmake")
    os.environ["PATH"] += f"{os.pathsep}{prefix}/bin"
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(build.jobs()))
    if cuda and not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", build.CUDA_ARCHITECTURES)


def _wheel_backend() -> Any:
    _prepare_environment()
    # Under --no-build-isolation, pip and uv install nothing for the build.
    sys.path.insert(0, str(packages.python_library(_SCIKIT_BUILD)))
    return importlib.import_module("scikit_build_core.build")


def prepare_metadata_for_build_wheel(*arguments: Any, **options: Any) -> Any:
    return _wheel_backend().prepare_metadata_for_build_wheel(*arguments, **options)


def build_wheel(*arguments: Any, **options: Any) -> Any:
    return _wheel_backend().build_wheel(*arguments, **options)


def prepare_metadata_for_build_editable(*arguments: Any, **options: Any) -> Any:
    return _wheel_backend().prepare_metadata_for_build_editable(*arguments, **options)


def build_editable(*arguments: Any, **options: Any) -> Any:
    return _wheel_backend().build_editable(*arguments, **options)


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:
    """An sdist needs no PyTorch, so it is built in the usual isolated environment."""
    return [_SCIKIT_BUILD]


def build_sdist(*arguments: Any, **options: Any) -> Any:
    return importlib.import_module("scikit_build_core.build").build_sdist(*arguments, **options)
