from embedloom.tables.rows import STALE, Rows, addresses_in, copy_vectors  # forwarding  # noqa
