"""The `zeroshard` command, which is the C++ program that the package carries."""

import os
import signal
import sys
from pathlib import Path

from . import _build


def main() -> None:
    # Python ignores SIGPIPE, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # After `pip install -e`, this file is in the checkout, and what was built is not.
    os.execv(Path(_build.__file__).with_name("bin") / "zeroshard", ["zeroshard", *sys.argv[1:]])


if __name__ == "__main__":
    main()
