"""Runs a script of accelerate, transformers or TRL with its models sharded."""

import argparse
import os
import runpy
import sys

from .._error import Error
from ._enable import enable


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m zeroshard.hf", description=__doc__)
    parser.add_argument("--config", help="a DeepSpeed JSON file. The default is ZeRO stage 3")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    options = parser.parse_args()
    if not options.module and not os.path.exists(options.script):
        parser.error(f"there is no script {options.script}")
    try:
        enable(options.config)
    except Error as error:
        sys.exit(f"zeroshard: {error}")
    sys.argv = [options.script, *options.arguments]
    if options.module:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(options.script))
        runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()
