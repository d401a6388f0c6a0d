"""The benchmarks' kernels from many fields give PyTorch's results at small, ragged sizes. Nothing here is timed."""

import pytest

from benchmarks.workloads import WORKLOADS


@pytest.mark.sampled(4)
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.kernel.__name__)
def test_results(workload, target):
    workload.verify(workload.kernel.on(target), workload.tiny)
