"""The package's exception."""


class Error(RuntimeError):
    """The message names the file, key, parameter or rank concerned, and how to fix the problem."""

    __module__ = "zeroshard"
