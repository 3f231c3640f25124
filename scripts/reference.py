"""Write the tables of docs/reference.md from the code."""

import argparse
import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

from pytest_recbench.cli.main import build_parser
from pytest_recbench.plugin.options import add_options
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.platform import DEVICE_TYPES
from pytest_recbench.settings.configs import config_schema
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.units import quantity

PAGE = Path(__file__).parents[1] / "docs/reference.md"
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def choices(node, definitions):
    """Yield the names that a setting's schema accepts in short form."""
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    yield from node.get("enum", ())
    for part in [*node.get("anyOf", ()), *filter(None, [node.get("items")])]:
        yield from choices(part, definitions)


def settings():
    yield "setting", "meaning", "default"
    schema, defaults = config_schema(), Settings().model_dump(mode="json")
    on_gpus = DEVICE_TYPES["cuda"].default_settings
    body = ast.parse(inspect.getsource(Settings)).body[0].body
    for field, docstring in pairwise(body):
        if isinstance(field, ast.AnnAssign):
            name, meaning = field.target.id, " ".join(docstring.value.value.split())
            names = dict.fromkeys(choices(schema["properties"].get(name, {}), schema["$defs"]))
            names = {} if name == "gate" else names  # The metrics have tables of their own.
            default = defaults[name]
            if isinstance(default, dict) and default:
                default = default[getattr(Settings(), name).short_for]
            unset = default in (None, [], {}) or name in ("world_size", "device")
            shown = "" if unset else f"`{str(default).lower()}`"
            shown += f"; on GPUs `{on_gpus[name]}`" if name in on_gpus else ""
            yield f"`{name}`", f"{meaning[:-1]}: {code(names)}." if names else meaning, shown


def options():
    yield "option", "meaning"
    parser = argparse.ArgumentParser(add_help=False)
    group = SimpleNamespace(addoption=parser.add_argument)
    add_options(SimpleNamespace(getgroup=lambda *_: group, addini=lambda *_, **__: None))
    for action in parser._actions:
        if action.help != argparse.SUPPRESS:
            value = action.metavar or "|".join(action.choices or ())
            yield f"`{f'{action.option_strings[0]} {value}'.strip()}`", action.help % ()


def metrics(*, exact):
    yield "metric", "meaning", "gated", "tolerance", "least change"
    for name, metric in METRICS.items():
        if metric.exact == exact:
            gated = "yes" if metric.gated else "no"
            least = metric.least_change and quantity(metric.least_change, metric.unit)
            yield f"`{name}`", metric.meaning, gated, f"{metric.default_tolerance:.0%}", least or ""


def commands():
    yield "command", "meaning"
    (subcommands,) = build_parser()._subparsers._group_actions
    for entry in subcommands._choices_actions:
        usage = " ".join(subcommands.choices[entry.dest].format_usage().split()[1:])
        yield f"`{usage.replace(' [-h]', '')}`", entry.help


TABLES = {
    "settings": settings,
    "options": options,
    "measured": lambda: metrics(exact=False),
    "counters": lambda: metrics(exact=True),
    "commands": commands,
}


def table(name):
    head, *rows = TABLES[name]()
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (head, *rows)]
    return f"| {lines[0]} |\n{'|---' * len(head)}|\n" + "".join(f"| {x} |\n" for x in lines[1:])


def updated(page):
    return BLOCK.sub(lambda found: found[1] + table(found[2]) + found[3], page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
