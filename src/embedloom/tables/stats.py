from embedloom.tables.state import Stats  # forwarding  # noqa
