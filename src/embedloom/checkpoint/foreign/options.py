"""Settings that are given for all tables or for one, as `16` or `TABLE=16`."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from embedloom.checkpoint.reading import listed, table_named
from embedloom.errors import InputError

Found = TypeVar("Found")


class PerTable:
    def __init__(self, flag: str, texts: Iterable[str], tables: Collection[str]) -> None:
        self._values: dict[str | None, int] = {}
        for text in texts:
            name, equals, number = text.rpartition("=")
            if not number.isdecimal() or int(number) < 1:
                raise InputError(f"{flag} takes a positive number or TABLE=NUMBER, not {text!r}")
            if equals and name not in tables:
                raise InputError(f"{flag} {text}: no such table; the tables are: {listed(tables)}")
            self._values[name if equals else None] = int(number)

    def named(self, table: str) -> int | None:
        return self._values.get(table)

    def get(self, table: str) -> int | None:
        return self._values.get(table, self._values.get(None))


def chosen(tables: Mapping[str, Found], names: Collection[str], owner: object) -> dict[str, Found]:
    """The tables named, or all if none is."""
    return {name: table_named(name, tables, owner) for name in names or tables}
