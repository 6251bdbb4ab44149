"""Run the benchmarks: all, or those that are named.

python -m experiments.benchmarks [NAME ...]
"""

import importlib
import os
import platform
import sys

# On two cores the peers are faster with one BLAS thread, by up to thirty times.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax

NAMES = "commands features extremes rollouts drjit riccati margins mpc identification export sac"

print(f"Python {platform.python_version()}, JAX {jax.__version__}, {jax.default_backend()}")
for name in sys.argv[1:] or NAMES.split():
    importlib.import_module(f"experiments.benchmarks.{name}").main()
