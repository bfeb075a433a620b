"""Jobs of several ranks: launching them, their collectives, and tables sharded by key.

Nothing is imported here, because the command reads `launch` without loading torch.
"""
