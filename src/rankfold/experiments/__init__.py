"""The papers' experiments, rerun: a figure and a table for each, and whether its claims held."""
