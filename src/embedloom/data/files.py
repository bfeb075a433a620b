from embedloom.data.sources import Paths, find_files  # forwarding  # noqa: F401
