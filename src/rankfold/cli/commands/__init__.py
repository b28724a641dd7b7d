"""A module per command. Each defines `command` and imports heavy libraries inside it, to keep `--help` quick."""
