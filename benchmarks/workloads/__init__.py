"""Kernels from many fields, on tensors and on tiles, as their authors would first write them."""

from functools import partial

from benchmarks.contest import Cases, Options
from benchmarks.workloads import (
    analysis,
    colours,
    imaging,
    losses,
    products,
    sampling,
    science,
    serving,
    signals,
    training,
    vision,
)

FIELDS = training, losses, serving, sampling, vision, colours, imaging, signals, science, analysis, products
WORKLOADS = [each for field in FIELDS for each in field.WORKLOADS]


def cases(options: Options) -> Cases:
    for workload in WORKLOADS:
        for sizes in workload.small, workload.large:
            yield f"workload: {workload.name} {'x'.join(map(str, sizes))}", partial(workload.contest, options, sizes)
