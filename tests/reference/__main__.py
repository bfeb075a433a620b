"""`make reference`: write docs/reference/, and pin whatever has been added to the surface."""

from tests.reference.surface import PAGES, PINS, current_facts, pinned_facts

for path, page in PAGES.items():
    path.write_text(page.text())
PINS.write_text("".join(f"{fact}\n" for fact in sorted(pinned_facts() | current_facts())))
