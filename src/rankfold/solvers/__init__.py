"""The one iteration loop, and a module per method."""
