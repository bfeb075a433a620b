"""The commands and their options."""

import enum
import inspect

import typer

from embedloom.cli import app
from tests.reference.page import Page

INTRODUCTION = """\
`python -m embedloom` is the same as `embedloom`, and every command takes `--help`.
`embedloom --version` prints the version. Progress goes to stderr and the result to stdout.

| Exit status | Meaning |
|---|---|
| 0 | Success |
| 1 | `compare` or `checkpoint verify` found a difference, or the program crashed |
| 2 | Bad input or usage, with one message that names the cause |
| 130, 143 | Stopped by Ctrl-C or SIGTERM |"""


def page():
    result = Page("Commands", INTRODUCTION)
    for name, command in _commands("embedloom", typer.main.get_command(app)):
        shown = [parameter for parameter in command.params if not parameter.hidden]
        usage = [_usage(p) for p in shown if _is_argument(p)]
        usage += [_usage(p) for p in shown if p.required and not _is_argument(p)]
        result.add(f"## {name}", f"`{' '.join([name, *usage])} [OPTIONS]`")
        result.add(inspect.cleandoc(command.help))
        rows = [[f"`{_spelled(p)}`", _default(p), p.help or ""] for p in shown]
        result.add_table(["Argument", "Default", "Meaning"], rows)
        result.facts.update(f"{name} {fact}" for fact in _facts(command.params))
    return result


def _commands(name, command):
    if not hasattr(command, "commands"):
        yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", child)


def _facts(parameters):
    places = {p.name: f"<{i + 1}>" for i, p in enumerate(filter(_is_argument, parameters))}
    required = [places.get(p.name, p.opts[0]) for p in parameters if p.required]
    yield f"needs {' '.join(sorted(required)) or 'nothing'}"
    for p in parameters:
        kind = "switch" if _is_flag(p) else "values" if p.multiple or p.nargs < 0 else "value"
        for name in [places[p.name]] if _is_argument(p) else p.opts:
            yield f"{name}: {kind} {_default(p)}".strip()
            yield from (f"{name}: may be {choice}" for choice in _choices(p))


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def _is_flag(parameter):
    return getattr(parameter, "is_flag", False)


def _choices(parameter):
    kind = parameter.type_descriptor.annotation
    return list(kind) if isinstance(kind, enum.EnumType) else []


def _spelled(parameter):
    value = "|".join(_choices(parameter)) or parameter.metavar or ""
    return value if _is_argument(parameter) else f"{', '.join(parameter.opts)} {value}".strip()


def _usage(parameter):
    text = _spelled(parameter).replace(", ".join(parameter.opts), parameter.opts[0], 1)
    return text if parameter.required or text.startswith("[") else f"[{text}]"


def _default(parameter):
    return str(parameter.default) if parameter.default else ""
