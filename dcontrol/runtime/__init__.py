"""What every layer stands on: arrays, precision, `jit`, threads, devices and users' code."""
