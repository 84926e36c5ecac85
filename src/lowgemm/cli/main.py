"""Parses the command line, and hands over to one function for each command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import lowgemm as lg
from lowgemm.cli import bench, explain, info, verify


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lowgemm", description=(lg.__doc__ or "").partition("\n")[0]
    )
    parser.add_argument("--version", action="version", version=lg.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, explain, verify, bench):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parser.set_defaults(argv=sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, TypeError, MemoryError, OSError, ImportError, lg.NoKernelError) as error:
        print(f"lowgemm: {error}", file=sys.stderr)
        return 2
