"""`complete` and its default solver."""
