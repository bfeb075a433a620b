from embedloom.tables.backend import LocalBackend as Ranks  # forwarding  # noqa
