import pytest

from tests.reference.surface import PAGES, current_facts, pinned_facts


def test_nothing_public_is_removed_or_changed():
    broken = sorted(pinned_facts() - current_facts())
    assert broken == [], "programs may depend on these"


def test_all_that_is_public_is_pinned():
    added = sorted(current_facts() - pinned_facts())
    assert added == [], "run `make reference`"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_reference_is_up_to_date(path):
    assert path.read_text() == PAGES[path].text(), "run `make reference`"
