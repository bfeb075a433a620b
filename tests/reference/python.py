"""The public functions and classes. What is not named here is internal."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import re
from inspect import Parameter

from pydantic import BaseModel

import embedloom as el
from embedloom.nn.module import TableOptions
from embedloom.tables import Limits, Table
from tests.reference.docstrings import add_docstring, arguments, code
from tests.reference.page import Page

NAMES = {
    "embedloom": [name for name in el.__all__ if callable(getattr(el, name))],
    "embedloom.init": el.init.__all__,
    "embedloom.optim": el.optim.__all__,
    "embedloom.optim.schedules": ["WarmupDecay"],
    "embedloom.nn": ["dense_state_dict", "load_dense_state_dict", "tables_of"],
    "embedloom.tables": ["Table"],
    "embedloom.checkpoint": ["History", "describe", "merge", "read_state", "resolve", "verify"],
    "embedloom.compare": ["assert_same", "compare"],
    "embedloom.data": [
        "Batch",
        "ColumnConfig",
        "DataConfig",
        "Dataset",
        "Schema",
        "infer_schema",
        "to_batch",
    ],
    "embedloom.ranking": ["DLRM", "DCNv2", "Features", "evaluate", "train"],
    "embedloom.retrieval": ["Result", "Retriever", "fit"],
}
_OF_A_TABLE = ["num_keys", "keys", "contains", "assign", "remove"]
MEMBERS = {
    "Embedding": ["forward", *_OF_A_TABLE],
    "EmbeddingBag": ["forward", *_OF_A_TABLE],
    "EmbeddingCollection": ["forward", "__getitem__", "num_keys"],
    "Table": [*_OF_A_TABLE, "nbytes", "disk_bytes"],
    "Predictor": ["predict"],
    "SparseOptimizer": ["step", "zero_grad", "add_param_group", "state_dict", "load_state_dict"],
    "History": ["path", "steps", "newest", "base_for", "prune"],
    "Dataset": ["batches", "hold_out"],
    "Schema": ["num_numbers", "id_features", "list_features", "describe", "to_json", "from_json"],
    "Retriever": ["retrieve", "retrieve_batch"],
}
ONLY_HANDED_OUT = {"Schema", "SparseOptimizer", "Table"}
"""Programs get these from Embedloom, and construct none."""

INTRODUCTION = """\
What this page names is public, as are the [commands](commands.md), the [config keys](config.md) and
the stored formats: later versions keep them working. All other modules and names are internal."""


def page():
    result = Page("Python API", INTRODUCTION)
    for module, names in NAMES.items():
        result.add(f"## {module}")
        for name in names:
            thing = getattr(importlib.import_module(module), name)
            result.add(f"### {name}")
            _describe(result, f"{module}.{name}", thing)
            for member in MEMBERS.get(name, ()):
                _describe_member(result, f"{module}.{name}.{member}", getattr(thing, member))
    _add_table_options(result)
    return result


def _describe(result, path, thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        result.facts.add(f"{path} is a {thing.__base__.__name__}")
    elif inspect.isclass(thing) and issubclass(thing, BaseModel) and path.endswith("Config"):
        result.facts.add(f"{path} is a section of the config")
        result.add("Its keyword arguments are the [config keys](config.md) of its section.")
    elif thing.__name__ not in ONLY_HANDED_OUT:
        result.add(code(_wrapped(path.rpartition(".")[2], _signature(path, thing, result.facts))))
    add_docstring(result, _doc(thing))
    if dataclasses.is_dataclass(thing):
        body = ast.parse(inspect.getsource(thing)).body[0].body
        rows = [
            [f"`{field.target.id}`", after.value.value]
            for field, after in itertools.pairwise(body)
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
        ]
        result.add_table(["Attribute", "Meaning"], rows)


def _describe_member(result, path, member):
    text = ".".join(path.split(".")[-2:])
    if callable(member):
        signature = _signature(path, member, result.facts)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        text += str(inspect.Signature(bare))
    else:
        result.facts.add(f"{path} is an attribute")
    result.add(f"#### `{text}`")
    add_docstring(result, _doc(member))


def _signature(path, function, facts):
    """Annotations are not pinned: they may be refined."""
    whole = inspect.signature(function)
    parameters = [p for p in whole.parameters.values() if p.name != "self"]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        unknown = set(arguments(_doc(function))) - whole.parameters.keys()
        assert not unknown, f"the docstring of {path} explains arguments that it lacks: {unknown}"
    starred = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in starred]
    facts.add(f"{path} needs {' '.join(required) or 'nothing'}")
    for number, p in enumerate(parameters, 1):
        place = "keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"argument {number}"
        facts.add(f"{path} {place} {p.replace(annotation=p.empty)}")
    returned = whole.empty if inspect.isclass(function) else whole.return_annotation
    return inspect.Signature(parameters, return_annotation=returned)


def _add_table_options(result):
    parameters = inspect.signature(Table).parameters | inspect.signature(Limits).parameters
    defaults = {name: repr(parameters[name].default) for name in TableOptions.__annotations__}
    result.facts.update(f"table option {name}={default}" for name, default in defaults.items())
    result.add(
        "## TableOptions",
        "The `**options` of every table. [Tables](../tables.md#options) and "
        "[Limits](../limits.md) explain them.",
    )
    rows = [
        [f"`{name}`", f"`{_plain(inspect.formatannotation(kind))}`", f"`{defaults[name]}`"]
        for name, kind in TableOptions.__annotations__.items()
    ]
    result.add_table(["Option", "Type", "Default"], rows)


def _wrapped(name, signature):
    line = name + _plain(str(signature))
    if len(line) <= 100:
        return line
    lines, kinds = [_plain(str(p)) for p in signature.parameters.values()], signature.parameters
    if keywords := [i for i, p in enumerate(kinds.values()) if p.kind is p.KEYWORD_ONLY]:
        lines.insert(keywords[0], "*")
    ending = _plain(str(signature.replace(parameters=[])))[1:]
    return "\n".join([f"{name}(", *(f"    {line}," for line in lines), ending])


def _plain(text):
    """Types as the source spells them, without their modules."""
    text = re.sub(r"(\*<class '|Unpack\[)[\w.]*TableOptions('>|\])", "TableOptions", text)
    text = re.sub(r"\b(?:[a-z_]\w*\.)+(?=[A-Z])|~", "", text)
    return text.replace("str | PathLike[str]", "PathLike")


def _doc(thing):
    """Neither inherited from torch, whose words would not fit, nor made up by `dataclass`."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if inspect.isclass(thing) and text.startswith(f"{thing.__name__}(") else text
