"""Processors with other numbers of cores, for which small data may count as large.

Many optimisations wait for a size at which they pay. They must be right at any size, so lower thresholds let small
programs reach them.
"""

import contextlib
import dataclasses
from unittest import mock

from tegula.ir.expr import const
from tegula.targets.cpu.machines import cpu_machine

_THRESHOLDS = {
    "catalog.reductions": {"_CACHED": 16, "_STRETCHES": 3, "_LONG": 7},
    "passes.banding": {"_RESIDENT": 256, "_SHORT_ROW": 512, "_TOTALS": 16, "_MANY_ROWS": 8},
    "passes.broadcasts": {"_LONG": 1},
    "passes.flatten": {"_MANY_ROWS": 4},
    "passes.halos": {"_FEWEST_STEPS": 2, "_FEW_STEPS": 5},
    "passes.orderings": {"_SORTED": 64, "_WIDEST": 256, "_BAND": 16, "_TURNED": 3},
    "passes.orient": {"_CACHED": 16},
    "passes.outline": {"_SHORT": 128, "Outliner.short": 128},
    "passes.owned_rows": {"_MANY": 1},
    "passes.radix": {"_CHUNK": const(100)},
    "passes.scalar_loops": {"_FEWEST": 2, "_STRETCH": 37},
    "passes.short_sums": {"_LONG": 8},
    "passes.tiling": {"_RESIDENT": 128, "Tiling.streamed": 256},
    "passes.tiny_products": {"_MANY": 4},
    "passes.updates": {"_WIDE": 32, "NEAR": 32, "_COMPACT": 64, "_FEWEST_COLUMNS": 5, "_FEW_ROWS": 2},
    "passes.upright": {"_SMALL": 0, "_SHORTEST_ROW": 2},
    "schedule.column_totals": {"_BAND": 64, "_NARROW": 16, "_CACHED": 2048},
    "schedule.context": {"_LARGEST_IN_ARENA": 4096},
    "schedule.copies": {"_LONG": 24},
    "schedule.indirection": {"_CACHED": 0},
    "schedule.interleaving": {"_SHORTEST": 64, "_LARGE": 64, "_BANDS": 1},
    "schedule.keeping": {"_MOST_COPIES": 2},
    "schedule.lookahead": {"_CACHED": 0},
    "schedule.nests": {"_MANY_ROWS": 4, "_LONG_ROW": 16, "_MUCH": 64},
    "schedule.prefetching": {"_LARGE": 64},
    "schedule.recurrences": {"_LONG_ROW": 16},
    "schedule.row_totals": {"_MANY": 2, "_LIGHT": 40},
    "schedule.streaming": dict.fromkeys(["_CROWDED", "_LARGE", "_SHORTEST_ROW", "_LONG_ROW"], 64)
    | dict.fromkeys(["_CACHES", "_FILLED"], 512),
    "schedule.updates": {"_BATCH": 48, "_SHORT_ROW": 20, "NEAR": 32, "_ROWS": 5, "_ROWS_AHEAD": 2},
}


def on_processor(function, cores, is_eager=False):
    """A jitted function, compiled for so many cores. If it `is_eager`, each of its kernels is shared among threads."""
    fields = {"cores": cores} | ({"sorted_at_once": 64, "scanned_at_once": 96} if is_eager else {})
    changes = {"runtime.builds.cpu_machine": lambda arch=None: dataclasses.replace(cpu_machine(arch), **fields)}
    if is_eager:
        changes |= {f"{module}.{name}": n for module, names in _THRESHOLDS.items() for name, n in names.items()}
        changes["schedule.costs.nanoseconds"] = lambda task: const(100_000)

    def call(*arguments):
        with contextlib.ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(mock.patch(f"tegula.{name}", value))
            return function(*arguments)

    return call
