"""What every part stands on: array types, saved files, whole-or-nothing output, and wording."""
