"""Allreduce against MPI's own. Run by itself, this shows how the collectives' times grow with the ranks."""

import functools
import math
import sys
import time
from collections.abc import Callable

import numpy as np

import tegula.distributed as pld

TURN = 0.02  # seconds of repeated calls in one measurement
TURNS = 5
SIZES = {"4 KiB": 1 << 10, "16 MiB": 1 << 22}
AWKWARD = {"4 KiB + 4 B": (1 << 10) + 1, "256 KiB": 1 << 16, "15.3 MiB": 4_000_037}


def best_times(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The slowest rank's seconds for each call. They take turns, and all ranks agree on how often to repeat them."""

    def batch(call: Callable[[], object], count: int) -> float:
        pld.tensor.barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return pld.tensor.allreduce(np.array([(time.perf_counter() - start) / count]), "max").item()

    best = {name: min(batch(call, 1) for _ in range(3)) for name, call in calls.items()}
    for _ in range(TURNS):
        best = {name: min(best[name], batch(call, math.ceil(TURN / best[name]))) for name, call in calls.items()}
    return best


def against_mpi(length: int, in_place: bool) -> dict[str, float]:
    from mpi4py import MPI

    world, (own, other) = MPI.COMM_WORLD, np.random.default_rng(0).integers(9, size=(2, length)).astype(np.float32)
    x, out = (own, other)[pld.rank()].copy(), np.empty(length, np.float32)
    source = out if in_place else x
    calls = {
        "Tegula": lambda: pld.tensor.allreduce(source, out=out),
        "MPICH": lambda: world.Allreduce(MPI.IN_PLACE if in_place else x, out),
    }
    for name, call in calls.items():
        out[...] = x
        call()
        assert np.array_equal(out, own + other), f"{name} gave a wrong sum"
    out[...] = 0  # which stays finite however often it is summed in place
    return best_times(calls)


def contest(length: int, in_place: bool):
    """Each round is one job, in which both take turns."""
    from benchmarks import floors
    from benchmarks.contest import Contest, Goal

    latest: dict[str, float] = {}

    def tegula() -> float:
        latest.update(pld.run(against_mpi, 2, args=[length, in_place], target="cpu")[0])
        return latest["Tegula"]

    # Both ranks read their operand and write their result, even if they tell each other nothing.
    bounds = [] if in_place or length < 1 << 20 else [floors.memory(2 * 4 * length, 1, 1)]
    return Contest(tegula, {"MPICH": lambda: latest["MPICH"]}, Goal(2), bounds)


def cases(options):
    """The ranks import this module, so it leaves the harness, and with it torch, to the functions that need it."""
    for name, length in (SIZES | (AWKWARD if options.awkward else {})).items():
        for in_place in False, True:
            title = f"distributed: allreduce f32 {name}{' in place' * in_place}, two ranks"
            yield title, functools.partial(contest, length, in_place)


def growth() -> dict[str, float]:
    calls = {"barrier": pld.tensor.barrier}
    for name, length in SIZES.items():
        x, out = np.ones(length, np.float32), np.empty(length, np.float32)
        for mode in "mesh", "ring":
            calls[f"{name} {mode}"] = functools.partial(pld.tensor.allreduce, x, mode=mode, out=out)
    return best_times(calls)


def main() -> None:
    """Under `mpiexec` there is one row, for the ranks that it has started."""
    for number, ranks in enumerate([pld.size()] if pld.size() > 1 else map(int, sys.argv[1:] or range(1, 6))):
        times = pld.run(growth, ranks)[0]
        rows = [["Ranks", *times], ["---"] * (1 + len(times))] * (not number)
        for row in [*rows, [str(ranks), *(f"{seconds * 1e6:.4g} µs" for seconds in times.values())]] * (not pld.rank()):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
