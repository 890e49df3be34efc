"""The package's exception."""

import re

# The library's messages name remedies in C++. Each pair rewrites one spelling for Python.
_SPELLINGS = (
    (r"\{\.(\w+) = true\}", r"\1=True"),
    (r"\b(?:zs::)?\w+Options::(\w+)", r"the argument \1"),
    (r"\btorch::optim\b", "torch.optim"),
    (r"\b(zs|Engine|Mesh|ZeroInit|Config|StepResult)::", r"\1."),
)


class Error(RuntimeError):
    """The message names the file, key, parameter or rank concerned, and how to fix the problem."""

    __module__ = "zeroshard"

    def __init__(self, message: str) -> None:
        for pattern, replacement in _SPELLINGS:
            message = re.sub(pattern, replacement, message)
        super().__init__(message)
