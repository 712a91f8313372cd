"""Parse the command line and hand over to one sub-command.

A sub-command is a module ``nkilib.cli.<name>`` with ``add_arguments(parser)`` and
``run(args) -> int``. Only the one that was asked for is imported.
"""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nkilib import __version__
from nkilib.errors import NkilibError

COMMANDS = {
    "run": "run a layer shard, GPT-OSS's by default, and compare it with the reference",
    "generate": "stream text from a transformers model, with its attention on the kernels",
    "calibrate": "write a model's FP8 cache scales, and report how often values clip",
    "estimate": "model a whole model's attention time and cache size from its config.json",
    "bench": "print modelled times beside the roofline",
    "profile": "show where a kernel's modelled time goes",
    "check": "report Python that the NKI compiler refuses",
    "selftest": "try each unproven instruction and each kernel on a device, and write a report",
    "doctor": "show the SDK, the devices and whose swa_fused_cte an import gets",
}

_TRACEBACK_VARIABLE = "NKILIB_TRACEBACK"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one sub-command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # for file names and text in other encodings
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(words)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `| head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (NkilibError, AssertionError, OSError, MemoryError) as error:  # kernels use `assert`
        if os.environ.get(_TRACEBACK_VARIABLE) == "1":
            raise
        message = " ".join(_describe(error).split())
        fallback = f"{type(error).__name__}; set {_TRACEBACK_VARIABLE}=1 to see where"
        if place := _place_of_bug(error):
            message = f"a bug in nkilib, not in your input: {place} raised {fallback}. {message}"
        print(f"nkilib: error: {message.strip() or fallback}", file=sys.stderr)
        return 1
    return status


def _place_of_bug(error: Exception) -> str | None:
    """The file and line of an assertion of ours, unless it is a kernel's refusal of a shape."""
    if type(error) is not AssertionError:
        return None
    from nkilib.layers.refusals import is_refusal

    frame = traceback.extract_tb(error.__traceback__)[-1]
    if is_refusal(error) or not Path(frame.filename).is_relative_to(Path(__file__).parents[1]):
        return None
    return f"{Path(frame.filename).name}:{frame.lineno}"


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory; use a smaller shape or model. {error}"
    return str(error)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage above it."""
        self.exit(2, f"{self.prog}: error: {message}; see {self.prog} --help\n")


def _dispatch(words: list[str]) -> int:
    parser = _Parser(
        prog="nkilib", description="Fused NKI kernels for AWS Trainium and Inferentia."
    )
    parser.add_argument("--version", action="version", version=f"swa-fused-nki {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = importlib.import_module(f"nkilib.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(_run=module.run)
    args = parser.parse_args(words or ["--help"])
    return int(args._run(args))
