"""A page of the reference, and the facts in it that programs can depend on."""


class Page:
    def __init__(self, title, introduction):
        note = "<!-- Made from the source by `make reference`. Do not edit. -->"
        self.blocks, self.facts = [note, f"# {title}", introduction], set()

    def add(self, *blocks):
        self.blocks += filter(None, blocks)

    def add_table(self, titles, rows):
        if rows:
            self.add("\n".join([_row(titles), "|---" * len(titles) + "|", *map(_row, rows)]))

    def text(self):
        return "\n\n".join(self.blocks) + "\n"


def _row(cells):
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
