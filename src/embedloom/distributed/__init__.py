"""Jobs of several ranks: launching them, their collectives, and tables sharded by key."""
