"""`sense` and its default solver."""
