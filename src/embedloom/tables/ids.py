from embedloom.tables.keys import as_keys  # forwarding  # noqa
