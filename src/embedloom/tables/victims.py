from embedloom.tables.eviction import EvictionRequest as Demand, find_candidates  # forwarding  # noqa
