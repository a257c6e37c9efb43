"""Choosing a sub-command, and turning what goes wrong into a line and an exit code.

A sub-command is a module with a docstring, `add_arguments(parser)` and `run(arguments) -> int`.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..errors import ModtrainError, ModtrainWarning
from . import check, export, im2rec, inspect, plot, predict, run
from .selftest import command as selftest

_COMMANDS = {
    "run": run,
    "im2rec": im2rec,
    "check": check,
    "plot": plot,
    "inspect": inspect,
    "export": export,
    "predict": predict,
    "selftest": selftest,
}

# The first is argparse's, and the others are a shell's for SIGINT and SIGPIPE.
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or the process's own, and return its exit code."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot spell should not cost the whole report.
        sys.stdout.reconfigure(errors="backslashreplace")

    def say(kind: str, message: object) -> None:
        print(f"modtrain {arguments.command}: {kind}: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ModtrainWarning)
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            code = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # Or Python would complain as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except OSError as error:
        say("error", f"'{error.filename}': {error.strerror}" if error.filename else error)
    except (ModtrainError, ValueError) as error:
        say("error", error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return _FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="modtrain", description="modtrain's tools.")
    parser.add_argument("--version", action="version", version=f"modtrain {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        description = module.__doc__ or ""
        summary = description.partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=description))
    return parser
