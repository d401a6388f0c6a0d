"""Results have the same bits for any number of threads, and from code that the disk cache supplies."""

import os
import subprocess
import sys

PROGRAM = """
import hashlib
import sys

import numpy as np
import tegula as tg

@tg.jit
def mixed(x):
    return tg.sum(x), tg.col_sum(x), x - tg.row_sum(x), x[:40] @ x[:40].T

def reference(x):
    return x.sum(), x.sum(0, keepdims=True), x - x.sum(1, keepdims=True), x[:40] @ x[:40].T

digests, shapes = {}, [(700, 900), (2, 100_000), (1, 50)]
for shape in shapes[:: int(sys.argv[1])]:
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    results = mixed(x)
    for got, expected in zip(results, reference(x.astype(np.float64))):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=0.02)
    digests[shape] = hashlib.sha256(b"".join(np.asarray(result).tobytes() for result in results)).hexdigest()
print(mixed.compilations, *(digests[shape] for shape in shapes))
"""


def test_threads_and_the_order_of_calls_change_no_bit(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)

    def run(threads, direction):
        environment = os.environ | {"TEGULA_NUM_THREADS": str(threads), "TEGULA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, script, str(direction)]
        compilations, *digests = subprocess.check_output(command, env=environment, text=True).split()
        return int(compilations), digests

    compilations, digests = run(1, 1)
    assert compilations > 0
    assert run(2, 1) == run(5, -1) == (0, digests)
