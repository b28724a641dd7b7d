"""The `rankfold` command."""
