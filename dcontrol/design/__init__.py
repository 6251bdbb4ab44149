"""A task near its goal: the size of each signal, and the regulator and filter there."""
