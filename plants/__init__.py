"""Example plants, one a file, written with dcontrol's public names alone. Each has a `task()`."""
