"""The API reference, which is generated from the public headers and the Python docstrings."""

from __future__ import annotations

import argparse
import subprocess

from . import python_package
from .packages import conda_environment
from .process import BUILD, ROOT, announce, run

_FOLDER = BUILD / "docs"
_DOXYFILE = f"""
PROJECT_NAME = zeroshard
INPUT = include/zeroshard
RECURSIVE = YES
STRIP_FROM_PATH = include
STRIP_FROM_INC_PATH = include
OUTPUT_DIRECTORY = "{_FOLDER}"
HTML_OUTPUT = cpp
GENERATE_LATEX = NO
HAVE_DOT = NO
EXTRACT_ALL = YES
JAVADOC_AUTOBRIEF = YES
MACRO_EXPANSION = YES
EXPAND_ONLY_PREDEF = YES
PREDEFINED = ZEROSHARD_API= TORCH_MODULE(name)=
QUIET = YES
WARN_AS_ERROR = FAIL_ON_WARNINGS
"""


def docs(_: argparse.Namespace, __: list[str]) -> None:
    """Write the API reference for C++ and for Python into build/docs."""
    doxygen = conda_environment("docs", ["doxygen"]) / "bin/doxygen"
    python, env = python_package.environment()
    announce("Generating the API reference")
    _FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run([doxygen, "-"], input=_DOXYFILE, text=True, cwd=ROOT, check=True)
    modules = ("zeroshard", "zeroshard.hf", "zeroshard.deepspeed")
    run(python, "-m", "pdoc", "--docformat", "google", "-o", _FOLDER / "python", *modules, env=env)
    print(f"Open {_FOLDER / 'cpp/namespacezeroshard.html'} or {_FOLDER / 'python/index.html'}")
