"""A module per experiment, named for its subject and found by itself.

Its docstring is the title, then the setting in words. It defines `run(options: Options) -> Outcome`, seeds its own
generators, takes well under a minute unless `options.full`, and raises `Skipped` if it lacks an input.
"""
