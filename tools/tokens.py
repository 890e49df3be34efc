#!/usr/bin/env python3
"""Turns text into tokens and back with a model's own Hugging Face tokenizer.

Needs `pip install transformers`. Examples:

    zeroshard-tokens file gpt2-folder book.txt book.npy
    zeroshard-tokens chat chat-model-folder chats.jsonl chats.npy chats-mask.npy
    zeroshard-tokens encode gpt2-folder 'Once upon'
    zeroshard generate --model gpt2-folder --ids '7454 2402' | zeroshard-tokens decode gpt2-folder
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PIECE_CHARACTERS = 1 << 20


def pieces(path: Path) -> Iterator[str]:
    """About a megabyte at a time, cut at line ends, without a BOM or carriage returns."""
    with path.open(encoding="utf-8-sig") as text:
        while lines := text.readlines(_PIECE_CHARACTERS):
            yield "".join(lines)


def chat_tokens(tokenizer: Any, path: Path) -> tuple[list[int], list[int]]:
    """The tokens of all conversations, and a mask that is 1 for those of the replies."""
    tokens: list[int] = []
    mask: list[int] = []

    def encode(messages: Any, *, prompts: bool = False) -> list[int]:
        return list(
            tokenizer.apply_chat_template(messages, add_generation_prompt=prompts)["input_ids"]
        )

    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            messages = json.loads(line)["messages"]
            if any("content" not in each and "tool_calls" not in each for each in messages):
                raise KeyError("content")
            replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path}, line {number}: {error!r}. "
                'Each line needs "messages", each with a "role" and a "content".'
            ) from None
        whole = encode(messages)
        own = [0] * len(whole)
        for reply in replies:
            answered = encode(messages[: reply + 1])
            if whole[: len(answered)] != answered:
                raise ValueError(
                    f"{path}, line {number}: the chat template rewrites earlier turns. "
                    "Put one reply in each conversation."
                )
            first = len(encode(messages[:reply], prompts=True))
            own[first : len(answered)] = [1] * (len(answered) - first)
        tokens += whole
        mask += own
    return tokens, mask


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    to_file = commands.add_parser("file", help="write a token file for `zeroshard train`")
    encode = commands.add_parser("encode", help="print the IDs of a prompt")
    decode = commands.add_parser("decode", help="print the text of the IDs on standard input")
    chat = commands.add_parser("chat", help="write the tokens and the mask of conversations")
    for command in (to_file, chat, encode, decode):
        command.add_argument("model", help="a Hugging Face folder or name that has the tokenizer")
    to_file.add_argument("text", type=Path)
    to_file.add_argument("out", type=Path, help="a .npy file, or a .bin file of uint16")
    chat.add_argument("text", type=Path, help='JSON Lines, with "messages" on each line')
    chat.add_argument("out", type=Path, help="a .npy file for --data")
    chat.add_argument("mask", type=Path, help="a .npy file for --mask")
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
    elif arguments.command == "chat":
        ids, mask = chat_tokens(tokenizer, arguments.text)
        for path, values in (
            (arguments.out, numpy.array(ids, "uint32")),
            (arguments.mask, numpy.array(mask, "uint8")),
        ):
            with path.open("wb") as out:
                numpy.save(out, values)
        print(f"Wrote {len(ids)} tokens, of which {sum(mask)} are in replies, to {arguments.out}")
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
            f"zeroshard-tokens: {getattr(arguments, 'text', 'the input')} is not UTF-8. Convert it."
        )
    except ImportError as error:
        sys.exit(f"zeroshard-tokens: {error}. Run `pip install transformers`.")
    except (OSError, ValueError) as error:
        sys.exit(f"zeroshard-tokens: {error}")


if __name__ == "__main__":
    main()
