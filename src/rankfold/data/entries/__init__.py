"""Observed entries: in memory, in shards, or on a GPU."""
