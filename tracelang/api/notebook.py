"""The `%%tl` cell magic. It keeps the last model that it loaded, so that the next cell starts at once."""

import argparse
import shlex
import warnings
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from tracelang.api.documents import source_from_text
from tracelang.api.verbs import ExpectationFailed, explain_prepared, prepare, run_prepared
from tracelang.driver.pool import ModelPool
from tracelang.driver.render import render_all
from tracelang.errors import TracelangError, TracelangWarning

_pool = ModelPool()  # one global is enough, since a kernel has one shell


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


def _parser() -> _Parser:
    parser = _Parser("%%%%tl", description="Runs the cell as a Tracelang document.", add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="the variable to put the results in")
    add("--out", metavar="DIR", help="write the declared files here")
    add("--set", action="append", default=[], metavar="NAME=EXPR", help="replace a binding or a sweep's list")
    add("--table", action="append", default=[], metavar="REF[=VARIABLE]", help="read a table from a variable")
    add("--model", metavar="VARIABLE", help="use a model that is already loaded")
    add("--tokenizer", metavar="VARIABLE", help="use a tokenizer that is already loaded")
    add("--explain", action="store_true", help="show what would run, and do not run it")
    add("--quiet", action="store_true", help="do not show the results")
    add("--engine", default="hooks", help="what runs the model")
    add("--data-root", metavar="DIR", help="look for tables only here")
    add("--no-optimize", action="store_true", help="one whole forward pass for each run")
    add("--device-map", metavar="DEVICE", help="cpu, cuda:0, mps, auto, …")
    add("--batch-size", type=int, metavar="N", help="the most rows in one model call")
    add("--timeout", type=float, metavar="SECONDS", help="how long to wait for a remote job")
    add("--cache", metavar="DIR", help="keep finished results here, and use those that it has")
    return parser


def load(shell: InteractiveShell) -> None:
    def tl(line: str, cell: str) -> object:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always", TracelangWarning)  # a cell that is run again warns again
                return _run_cell(shell, _arguments(line), cell)
        except TracelangError as error:
            notes = getattr(error, "__notes__", None) or [render_all([error.diagnostic], {})]
            # IPython shows these lines in place of a traceback, and the cell still counts as failed.
            vars(error)["_render_traceback_"] = "\n".join(notes).strip("\n").splitlines
            raise

    tl.__doc__ = _parser().format_help()
    shell.register_magic_function(tl, "cell", "tl")


def unload(shell: InteractiveShell) -> None:
    shell.magics_manager.magics["cell"].pop("tl", None)
    _pool.clear()


def _arguments(line: str) -> argparse.Namespace:
    parser = _parser()
    try:
        args = parser.parse_args(shlex.split(line))
    except ValueError as error:
        parser.error(str(error))
    if args.name is not None and not args.name.isidentifier():
        parser.error(f"`{args.name}` cannot be a variable's name")
    if not all("=" in each for each in args.set):
        parser.error("write --set as name=value, such as layer=0..4")
    return args


def _run_cell(shell: InteractiveShell, args: argparse.Namespace, cell: str) -> object:
    def variable(name: str | None) -> Any:
        if name is not None and shell.user_ns.get(name) is None:
            raise UsageError(f"There is no variable `{name}`.")
        return name and shell.user_ns[name]

    def bind(value: object) -> None:
        if args.name is not None:
            shell.user_ns[args.name] = value

    tables = {ref: variable(name or ref) for ref, _, name in (each.partition("=") for each in args.table)}
    prepared = prepare(
        source_from_text("\n" + cell, "<cell>"),  # the magic's own line is the first
        dict(each.split("=", 1) for each in args.set),
        tables,
        variable(args.model),
        variable(args.tokenizer),
        args.engine,
        args.data_root,
        not args.no_optimize,
    )
    try:
        reply = (
            explain_prepared(prepared)
            if args.explain
            else run_prepared(prepared, args.out, args.device_map, args.batch_size, args.timeout, args.cache, _pool)
        )
    except ExpectationFailed as failure:
        bind(failure.results)
        if not args.quiet:
            display(failure.results)
        raise
    bind(reply)
    return None if args.quiet else reply
