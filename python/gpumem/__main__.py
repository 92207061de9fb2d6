# SPDX-License-Identifier: Apache-2.0
"""``python3 -m gpumem load``, which ``gpumem load`` runs to fetch, filter or convert a model."""

from __future__ import annotations

import argparse
import functools
import operator
import os
import signal
import sys
import time

from . import _convert, _models
from ._dtypes import format_size
from ._select import Request


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


class _Meter:
    """Progress on standard error: one line that is redrawn, or in a log, one each ten seconds."""

    def __init__(self, source: str) -> None:
        self.source = _printable(source)
        self.live = sys.stderr.isatty()
        self.drawn = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if done < total and time.monotonic() - self.drawn < (0.1 if self.live else 10):
            return
        self.drawn = time.monotonic()
        line = f"{self.source}: {100 * done // total if total else 100}% of {format_size(total)}"
        print(line, end="\r" if self.live and done < total else "\n", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python3 -m gpumem")
    about = "Put a model in GPU memory, and print its path."
    load = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "load", description=about, help=about, allow_abbrev=False
    )
    add = load.add_argument
    add("source", metavar="SOURCE", help="a file, a folder, or hf:OWNER/NAME[@REVISION]")
    add("dest", metavar="DEST", nargs="?", help="the copy's path, or a devN to load into")
    add("--dtype", metavar="TYPE", help="cast to float16, bfloat16, float32 or float64")
    for option, meaning in ("--include", "take only"), ("--exclude", "leave out"):
        add(option, metavar="PATTERN", action="append", default=[], help=f"{meaning} such files")
    for option, flag, meaning in (
        ("--pin", _models.PIN, "pin what is loaded"),
        ("--share", _models.SHARE, "let anyone who can read the files attach them"),
        ("--delete", _models.DELETE, "remove from the folder all that its source lacks"),
    ):
        add(option, dest="flags", action="append_const", const=flag, default=[], help=meaning)
    add("--force", action="store_true", help="ask the hub again, and load what seems unchanged")
    add("-q", "--quiet", action="store_true", help="print only the path, and errors")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    try:
        dtype = None if args.dtype is None else _convert.float_name(args.dtype)
    except ValueError as error:
        parser.error(str(error))
    if args.quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    request = Request(dtype, include=tuple(args.include), exclude=tuple(args.exclude))
    flags = functools.reduce(operator.or_, args.flags, 0)
    options = _models.Options(args.force, flags, None if args.quiet else _Meter(args.source))
    try:
        path = _models.load_any(args.source, args.dest, request, options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, ValueError, ImportError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename and error.strerror:
            message = f"{error.filename}: {error.strerror}"
        print(f"gpumem: {_printable(message)}", file=sys.stderr)
        return 1
    print(_printable(str(path)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
