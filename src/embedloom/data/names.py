"""Column names, which match whatever their letter case and spacing."""

import difflib
import functools
import re
from collections.abc import Iterable, Sequence

CRITEO_COUNTS = [f"I{i}" for i in range(1, 14)]
CRITEO_IDS = [f"C{i}" for i in range(1, 27)]
USERS = ("user_id", "user", "uid", "customer_id", "member_id", "visitor_id", "reviewer_id")
ITEMS = (
    *("item_id", "item", "iid", "movie_id", "product_id", "article_id", "video_id", "song_id"),
    *("sku", "asin", "stock_code"),
)


def canonical(name: str) -> str:
    """Returns the spelling that a schema stores.

    >>> canonical(" User ID")
    'user_id'
    """
    return "_".join(name.casefold().split())


def loose(name: str) -> str:
    """Returns a name without letter case, spaces, hyphens, underscores or RecBole's type."""
    name = re.sub(":(token|float)(_seq)?$", "", name) if ":" in name else name
    return "".join(name.casefold().replace("_", "").replace("-", "").split())


def positional(index: int) -> str:
    """Returns the name for a column without a header."""
    return f"column_{index + 1}"


def match(wanted: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Maps each wanted name to its spelling among `names`. Absent names are left out."""
    wanted = list(wanted)
    exact = {canonical(name): name for name in names}
    found = {name: exact[canonical(name)] for name in wanted if canonical(name) in exact}
    taken = set(found.values())
    spare = {loose(name): name for name in names if name not in taken}
    return {name: spare[loose(name)] for name in wanted if loose(name) in spare} | found


@functools.lru_cache(maxsize=4096)
def natural_order(name: str) -> tuple[str | int, ...]:
    """A sort key that puts `c2` before `c10`."""
    parts = re.split(r"([0-9]+)", name)
    return tuple(int(part) if i % 2 else part for i, part in enumerate(parts))


def listing(names: Sequence[str], most: int = 12) -> str:
    """Returns the first `most` names, quoted, for a message."""
    shown = ", ".join(quoted(name) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def quoted(text: str) -> str:
    """Quotes a user's text for a message: shortened, and with control characters escaped."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def suggestion(name: str, names: Sequence[str]) -> str:
    """Returns the end of a message about an unknown name: the nearest one, or all of them."""
    nearest = difflib.get_close_matches(canonical(name), [canonical(n) for n in names], n=1)
    return f"did you mean {quoted(nearest[0])}?" if nearest else f"there are {listing(names)}"
