"""Times Tegula, its peers and the hardware floor in one run: `python -m benchmarks --help`."""

import os

# These hold NumPy to slower kernels than the host has. It reads them when it is imported.
for _name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
    os.environ.pop(_name, None)
