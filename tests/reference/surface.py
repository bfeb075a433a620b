"""The public surface as it is now, and as it has been promised."""

from pathlib import Path

from tests.reference import commands, config, python

_FOLDER = Path(__file__).parents[2] / "docs/reference"

PAGES = {
    _FOLDER / "python.md": python.page(),
    _FOLDER / "commands.md": commands.page(),
    _FOLDER / "config.md": config.page(),
}
PINS = Path(__file__).with_name("pinned.txt")


def current_facts():
    return {fact for page in PAGES.values() for fact in page.facts}


def pinned_facts():
    return set(PINS.read_text().splitlines())
