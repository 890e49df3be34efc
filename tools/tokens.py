#!/usr/bin/env python3
"""Turns text into tokens and back with a model's own Hugging Face tokenizer.

Needs `pip install transformers`. Examples:

    tokens.py file gpt2-folder book.txt book.npy
    zeroshard generate --model gpt2-folder --ids "$(tokens.py encode gpt2-folder 'Once upon')" |
        tokens.py decode gpt2-folder
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_PIECE_CHARACTERS = 1 << 20


def pieces(path: Path) -> Iterator[str]:
    """About a megabyte at a time, cut at line ends, without a BOM or carriage returns."""
    with path.open(encoding="utf-8-sig") as text:
        while lines := text.readlines(_PIECE_CHARACTERS):
            yield "".join(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    to_file = commands.add_parser("file", help="write a token file for `zeroshard train`")
    encode = commands.add_parser("encode", help="print the IDs of a prompt")
    decode = commands.add_parser("decode", help="print the text of the IDs on standard input")
    for command in (to_file, encode, decode):
        command.add_argument("model", help="a Hugging Face folder or name that has the tokenizer")
    to_file.add_argument("text", type=Path)
    to_file.add_argument("out", type=Path, help="a .npy file, or a .bin file of uint16")
    encode.add_argument("prompt")
    arguments = parser.parse_args()
    if arguments.command == "file" and arguments.out.suffix.lower() not in (".npy", ".bin"):
        parser.error(f"{arguments.out} must end in .npy or .bin")
    return arguments


def run(arguments: argparse.Namespace) -> None:
    import numpy
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    # transformers makes up an empty tokenizer for a folder that has only weights.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(
            f"{arguments.model} has no tokenizer. Name the model that it started from."
        )
    if arguments.command == "encode":
        print(*tokenizer.encode(arguments.prompt))
    elif arguments.command == "decode":
        print(tokenizer.decode([int(word) for word in re.findall(r"[^\s,]+", sys.stdin.read())]))
    else:
        raw = arguments.out.suffix.lower() == ".bin"
        dtype = numpy.uint16 if len(tokenizer) <= 1 << 16 else numpy.uint32
        if raw and dtype != numpy.uint16:
            raise ValueError(f"{len(tokenizer)} tokens do not fit in uint16. Write a .npy file.")
        parts = [
            numpy.array(tokenizer.encode(piece, add_special_tokens=False, verbose=False), dtype)
            for piece in pieces(arguments.text)
        ]
        tokens = numpy.concatenate([numpy.empty(0, dtype), *parts])
        with arguments.out.open("wb") as out:
            tokens.tofile(out) if raw else numpy.save(out, tokens)
        print(f"Wrote {len(tokens)} tokens to {arguments.out}")


def main() -> None:
    arguments = parse_arguments()
    try:
        run(arguments)
    except UnicodeDecodeError:
        sys.exit(
            f"tokens.py: {getattr(arguments, 'text', 'the input')} is not UTF-8. Save it as UTF-8."
        )
    except ImportError as error:
        sys.exit(f"tokens.py: {error}. Run `pip install transformers`.")
    except (OSError, ValueError) as error:
        sys.exit(f"tokens.py: {error}")


if __name__ == "__main__":
    main()
