"""Google-style docstrings as Markdown."""

import re
import textwrap

_SECTION = re.compile(r"^([A-Z][a-z]+(?: Args)?):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*?):\s(.*?)(?=^\S|\Z)", re.MULTILINE | re.DOTALL)
_TITLES = {"Args": "Argument", "Keyword Args": "Argument", "Attributes": "Attribute"}


def arguments(doc):
    """The names that the docstring's `Args` explain."""
    bodies = [body for title, body in _SECTION.findall(doc + "\n") if title.endswith("Args")]
    names = [name for body in bodies for name, _ in _entries(body)]
    return [part.strip("* ") for name in names for part in name.split(",")]


def add_docstring(page, doc):
    """Add its paragraphs and examples, with tables for the arguments and the attributes."""
    text, *sections = _SECTION.split(doc + "\n")
    _add_text(page, text)
    for title, body, after in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        if title in _TITLES:
            rows = [[f"`{name}`", meaning] for name, meaning in _entries(body)]
            page.add_table([_TITLES[title], "Meaning"], rows)
        elif title == "Raises":
            page.add(*(_labelled(f"Raises `{name}`", cause) for name, cause in _entries(body)))
        elif title.startswith("Example"):
            _add_text(page, textwrap.dedent(body))
        else:
            page.add(_labelled(title, body))
        _add_text(page, after)


def code(text):
    return f"```python\n{text}\n```"


def _add_text(page, text):
    for paragraph in text.strip("\n").split("\n\n"):
        is_example = paragraph.lstrip().startswith(">>>")
        page.add(code(textwrap.dedent(paragraph)) if is_example else paragraph)


def _entries(body):
    body = textwrap.dedent(body)
    assert _ENTRY.match(body), f"expected `name: meaning`, not {body!r}"
    return _ENTRY.findall(body)


def _labelled(label, text):
    return textwrap.fill(" ".join([f"**{label}:**", *text.split()]), 120, break_on_hyphens=False)
