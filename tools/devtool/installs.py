"""Tries each way of installing the Python package, as a user would."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from .packages import conda_environment
from .peers import TEST_TOOLS, peers_environment, pinned_libraries
from .process import BUILD, ROOT, TOOLCHAIN, announce, output, run

# Each way starts with this folder empty.
_FOLDER = BUILD / "installs"
_PIP_INSTALL = ("-m", "pip", "install", "--quiet")
_TRAIN = """
import torch, zeroshard as zs
with zs.ZeroInit():
    model = torch.nn.Linear(5, 7)
engine = zs.Engine(model, {"zero_optimization": {"stage": 3}, "optimizer": {"type": "SGD"}})
engine.backward(model(torch.ones(5, device=zs.device())).sum())
assert engine.step().applied and zs.world_size() == 2 and zs.info(model.weight).numel < 35
"""


def _tool(name: str) -> Path:
    specs = ["python=3.13", "pip", "python-build", "uv", "ccache", "ninja", "libaio"]
    return conda_environment("installs", specs) / "bin" / name


def _quick_build(base: Path) -> dict[str, str]:
    """Variables for an unoptimized build, which every copy of the sources under `base` shares."""
    defines = [
        "CMAKE_CXX_FLAGS_RELEASE=-O0",
        "CMAKE_CUDA_FLAGS_RELEASE=-O0",
        f"CMAKE_CXX_COMPILER_LAUNCHER={_tool('ccache')}",
        f"CMAKE_CUDA_COMPILER_LAUNCHER={_tool('ccache')}",
        "CMAKE_UNITY_BUILD_RELOCATABLE=ON",
    ]
    return {
        **os.environ,
        "SKBUILD_CMAKE_DEFINE": ";".join(defines),
        "TORCH_CUDA_ARCH_LIST": "7.5+PTX",
        # With the build folder inside the sources, ccache sees the same relative paths in any copy.
        "SKBUILD_BUILD_DIR": "build/wheel",
        "CCACHE_BASEDIR": str(base),
        "CCACHE_DIR": os.environ.get("CCACHE_DIR", str(TOOLCHAIN / "ccache")),
        "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_mtime,include_file_ctime",
    }


def newest_environment() -> tuple[Path, dict[str, str]]:
    """Installs the checkout beside PyPI's newest PyTorch and libraries, in .toolchain/newest.

    Returns that Python, and the variables that it needs. The build has a CUDA 12 nvcc first on
    PATH, which it must pass over, since PyTorch's wheel is for a later CUDA.
    """
    prefix = TOOLCHAIN / "newest"
    python = prefix / "bin/python"
    announce("Installing the newest PyTorch and libraries from PyPI")
    run(_tool("python"), "-m", "venv", prefix)
    names = [line.partition("==")[0] for line in pinned_libraries()]
    run(python, *_PIP_INSTALL, "--upgrade", "torch", *names, *TEST_TOOLS)

    cuda12 = conda_environment("cuda12", ["cuda-version=12", "cuda-nvcc-impl"])
    env = {**_quick_build(ROOT), "CUDA_HOME": str(cuda12), "CUDA_PATH": str(cuda12)}
    env["PATH"] = f"{cuda12}/bin{os.pathsep}{env['PATH']}"
    announce("Installing the checkout beside them")
    # CMake's cache would describe an earlier PyTorch.
    shutil.rmtree(ROOT / env["SKBUILD_BUILD_DIR"], ignore_errors=True)
    run(python, *_PIP_INSTALL, "--no-build-isolation", ROOT, env=env)
    return python, {**os.environ, "PATH": f"{prefix}/bin{os.pathsep}{os.environ['PATH']}"}


def _copy_of_checkout() -> Path:
    """The working tree as a new git repository, with no tools installed in it."""
    copy = _FOLDER / "source"
    listed = output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ("git", "-c", "user.name=zeroshard", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message=Copy"]):
        run(*git, *command, cwd=copy)
    return copy


def _conda_python(pip: bool = True) -> Path:
    """The Python of a new environment that has links to conda's PyTorch and the rest beside it."""
    peers, prefix = peers_environment(), _FOLDER / "environment"
    run(peers / "bin/python", "-m", "venv", "--without-pip", prefix)
    site_packages = next(prefix.glob("lib/*/site-packages"))
    for package in (peers / site_packages.relative_to(prefix)).iterdir():
        if pip or package.name.partition("-")[0] != "pip":
            (site_packages / package.name).symlink_to(package)
    return prefix / "bin/python"


def _install(*command: str | Path) -> None:
    # pip and uv unpack the sources in these two folders.
    folders = {"TMPDIR": str(_FOLDER), "UV_CACHE_DIR": str(_FOLDER / "uv")}
    # With --no-deps, nothing is upgraded through the environment's links.
    run(*command, "--no-build-isolation", "--no-deps", env={**_quick_build(_FOLDER), **folders})


def _with_pip(*source: str | Path) -> Path:
    python = _conda_python()
    _install(python, *_PIP_INSTALL, "--no-cache-dir", *source)
    return python


def _sdist(*builder: str | Path) -> Path:
    run(*builder, "--sdist", cwd=_copy_of_checkout())
    return next(_FOLDER.glob("source/dist/*.tar.gz"))


def _editable() -> Path:
    source = _copy_of_checkout()
    python = _with_pip("--editable", source)
    with (source / "python/zeroshard/_job.py").open("a") as module:
        module.write("EDITED = True\n")
    run(python, "-c", "from zeroshard._job import EDITED", cwd=_FOLDER)
    return python


def _with_uv() -> Path:
    uv, python = _tool("uv"), _conda_python(pip=False)
    _install(uv, "pip", "install", "--python", python, _sdist(uv, "build", "--python", python))
    return python


def _after_following_the_advice() -> Path:
    """A user who leaves out --no-build-isolation is told to add it, and does."""
    python, source = _conda_python(), _copy_of_checkout()
    command: list[str | Path] = [python, *_PIP_INSTALL, "--no-deps", source]
    refused = subprocess.run(command, capture_output=True, text=True, check=False)
    if "install zeroshard with --no-build-isolation" not in refused.stderr:
        sys.exit(f"An isolated build did not advise --no-build-isolation:\n{refused.stderr}")
    _install(*command)
    return python


# Each returns the Python that it installed into. All but the last use conda's PyTorch.
_WAYS: dict[str, Callable[[], Path]] = {
    "checkout": _after_following_the_advice,
    "git": lambda: _with_pip(f"git+{_copy_of_checkout().as_uri()}"),
    "sdist": lambda: _with_pip(_sdist(_tool("python"), "-m", "build")),
    "editable": _editable,
    "uv": _with_uv,
    "nvcc12": lambda: newest_environment()[0],
}


def installs(options: argparse.Namespace, _: list[str]) -> None:
    """Install the Python package in each supported way, and train a step on two ranks with it."""
    for way in options.way or _WAYS:
        announce(f"Trying the {way} install")
        shutil.rmtree(_FOLDER, ignore_errors=True)
        _FOLDER.mkdir(parents=True)
        python = _WAYS[way]()
        launch = (python.with_name("zeroshard"), "launch", "-n", "2")
        run(
            *launch,
            python,
            "-c",
            _TRAIN,
            env={**os.environ, "ZEROSHARD_DEVICE": "cpu"},
            cwd=_FOLDER,
        )
        announce(f"The {way} install trained a step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--way", action="extend", nargs="+", choices=_WAYS, help="try only these ways"
    )
