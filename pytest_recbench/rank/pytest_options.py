"""Configuring a rank's pytest: its arguments, other plugins' options, and its debugger.

Only the controller selects tests, retries them and writes reports, so those options are switched
off on ranks. A rank has no terminal, so its pdb reads and writes through the controller.
"""

import io
import os
import pdb
import secrets
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

import pytest

from pytest_recbench._compat import pytest_internals
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import Job
from pytest_recbench.protocol.messages import Message, Prompt, Typed
from pytest_recbench.protocol.output import bounded

_DISABLED_OPTIONS: dict[str, Any] = {
    # pytest itself. The launcher captures output, so that it survives a crash.
    **dict.fromkeys(["keyword", "markexpr"], ""),
    **dict.fromkeys(["deselect", "xmlpath", "pastebin", "durations"]),
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "cacheclear", "usepdb"], False),
    **dict.fromkeys(["stepwise", "stepwise_skip", "stepwise_reset", "pyargs"], False),
    "maxfail": 0,
    "usepdb_cls": ("pytest_recbench.rank.pytest_options", "RankPdb"),
    "log_file": os.devnull,
    # xdist
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    # pytest-cov
    "cov_report": {},
    "cov_fail_under": 0,
    # pytest-benchmark
    **dict.fromkeys(["benchmark_json", "benchmark_save", "benchmark_autosave"]),
    **dict.fromkeys(["benchmark_only", "benchmark_skip"], False),
    **{name: [] for name in ["benchmark_compare", "benchmark_histogram"]},
    "benchmark_compare_fail": None,
    # pytest-html, pytest-reportlog, pytest-json-report, allure
    **dict.fromkeys(["htmlpath", "report_log", "allure_report_dir"]),
    "json_report": False,
}
_DISABLED_PLUGINS = ("pytest_timeout", "pytest_rerunfailures")


def rank_arguments(job: Job, folder: Path) -> list[str]:
    """Return the user's pytest arguments, with the rank's own temporary and cache folders added."""
    args = job.args
    rank_args = ["--capture=no", f"--rootdir={job.rootdir}", f"--basetemp={folder / 'tmp'}"]
    if job.has_cache:
        rank_args += ["-o", f"cache_dir={folder / 'cache'}"]
    end = args.index("--") if "--" in args else len(args)
    # pytest-benchmark opens this file while the arguments are being parsed.
    user_args = args[:end]
    for index, arg in enumerate(args[:end]):
        if arg.startswith("--benchmark-json="):
            user_args[index] = f"--benchmark-json={os.devnull}"
        elif index > 0 and args[index - 1] == "--benchmark-json":
            user_args[index] = os.devnull
    return [*user_args, *rank_args, *args[end:]]


def separate_coverage(file: Path | None) -> None:
    """Give this rank a coverage file of its own, named so that pytest-cov will combine it."""
    if file:
        os.environ["COVERAGE_FILE"] = f"{file}.rank{secrets.token_hex(8)}"


def switch_off_options(config: pytest.Config, shared: dict[str, Any]) -> None:
    """Disable the options that only the controller acts on, then apply the values in `shared`."""
    # pytest-cov keeps the namespace from the first, partial parse.
    for namespace in (config.option, config.known_args_namespace):
        for name, value in {**_DISABLED_OPTIONS, **shared}.items():
            if hasattr(namespace, name):
                setattr(namespace, name, value)


def switch_off_plugins(config: pytest.Config) -> None:
    """Unregister plugins that must not act on ranks.

    This is done late, so that their options still parse and their markers are still known.
    """
    for plugin in config.pluginmanager.get_plugins():
        if getattr(plugin, "__name__", None) in _DISABLED_PLUGINS:
            config.pluginmanager.unregister(plugin)
    if config.pluginmanager.has_plugin("terminalreporter"):
        nowhere = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
        pytest_internals.redirect_terminal(config, nowhere)


class _ControllerTerminal(io.StringIO):
    """pdb's stdin and stdout. Output is buffered, and sent to the controller when pdb reads."""

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        typed = RankPdb.exchange(Prompt(text=bounded(self.getvalue())))
        assert isinstance(typed, Typed)
        self.seek(0)
        self.truncate()
        return "continue\n" if typed.line is None else typed.line or "quit\n"


class RankPdb(pdb.Pdb):
    """The debugger that `breakpoint()` and `--trace` open on a rank, set as pytest's `--pdbcls`."""

    exchange: ClassVar[Callable[[Message], Message]]
    rank: ClassVar[int]
    no_terminal: ClassVar[str | None]

    def __init__(self, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if self.no_terminal:
            raise RecbenchError(f"{self.no_terminal}. Here, use --showlocals, or print with -s")
        line = _ControllerTerminal()
        super().__init__(stdin=line, stdout=line, nosigint=True)
        self.prompt = f"(Pdb rank {self.rank}) "


def post_mortem(traceback: TracebackType, failure: str) -> None:
    debugger = RankPdb()
    debugger.message(failure)
    debugger.reset()
    debugger.interaction(None, traceback)
    if debugger.quitting:
        pytest.exit("Quitting debugger")
