"""What every layer needs in order to compute in both NumPy and JAX: arrays, settings, threads."""

import os

IMPORTER = os.getpid()  # The process that imported the package.
