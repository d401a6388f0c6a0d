"""The GPUs that the CUDA back end writes code for."""

from __future__ import annotations

from tegula.schedule.machine import Machine
from tegula.types.errors import LoweringError

WARP = 32
ARCHS = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121")

_REGISTERS = 11  # with so few, the schedule's register tile is eight rows of one value per thread
_MULTIPROCESSORS = 128  # a nominal number, so that results are the same on every card


def cuda_machine(arch: str | None = None) -> Machine:
    """One warp, as the schedule sees it. The default is the oldest architecture, whose PTX the others accept."""
    arch = ARCHS[0] if arch is None else arch
    if arch not in ARCHS:
        raise LoweringError(f"{arch!r} is not a GPU that Tegula compiles for", f"use one of: {' '.join(ARCHS)}")
    return Machine(
        "nvptx64-nvidia-cuda",
        arch,
        "",
        lanes=WARP,
        registers=_REGISTERS,
        products={},
        cores=_MULTIPROCESSORS,
        unroll=1,
        shuffles=False,
    )
