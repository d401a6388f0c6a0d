"""The passes, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tegula.ir.debugging import refuse_breakpoints
from tegula.ir.extern import refuse_externs
from tegula.ir.prune import prune
from tegula.ir.stmt import Function
from tegula.passes.accumulators import accumulate_in_place
from tegula.passes.banding import form_bands
from tegula.passes.broadcasts import skip_repeats
from tegula.passes.carry import carry_in_buffers
from tegula.passes.exclusive import spare_atomics
from tegula.passes.fusion import fuse_in_blocks
from tegula.passes.halos import load_halos
from tegula.passes.lanes import serialise_lanes
from tegula.passes.outline import outline
from tegula.passes.owned_rows import share_out_rows
from tegula.passes.paddings import fuse_paddings
from tegula.passes.planes import split_planes
from tegula.passes.private_totals import use_private_totals
from tegula.passes.products import raise_products
from tegula.passes.recomputing import recompute
from tegula.passes.regroup import regroup
from tegula.passes.reshapes import postpone_reshapes
from tegula.passes.results import place_results, return_in_place
from tegula.passes.reuse import reuse_dead_tiles
from tegula.passes.scalar_loops import widen_scalar_loops
from tegula.passes.short_sums import turn_short_sums
from tegula.passes.simplify import simplify
from tegula.passes.sinking import sink_loops
from tegula.passes.sizes import settle_sizes
from tegula.passes.sorted_values import sort_values_alone
from tegula.passes.states import update_states_in_place
from tegula.passes.tiny_products import expand_tiny_products
from tegula.passes.unrolling import unroll_short_loops
from tegula.passes.upright import copy_upright
from tegula.passes.waves import form_waves
from tegula.schedule.machine import Machine

PREPARATION: list[Callable[[Function], Function]] = [
    refuse_externs,
    refuse_breakpoints,
    serialise_lanes,
    simplify,
    regroup,
    raise_products,  # while the accumulator is still a value
    expand_tiny_products,
    reuse_dead_tiles,
    carry_in_buffers,
    return_in_place,
]
"""The passes that are the same for every machine."""


def passes(machine: Machine) -> list[Callable[[Function], Function]]:
    """Each keeps the program's meaning, so the interpreter can run the function after any of them."""
    return [
        load_halos,  # while statements still name their operators
        functools.partial(sort_values_alone, machine=machine),
        settle_sizes,
        unroll_short_loops,
        *PREPARATION,
        skip_repeats,
        functools.partial(spare_atomics, machine=machine),
        functools.partial(use_private_totals, machine=machine),
        functools.partial(share_out_rows, machine=machine),
        functools.partial(use_private_totals, machine=machine, as_last_resort=True),
        copy_upright,
        postpone_reshapes,
        place_results,
        split_planes,
        turn_short_sums,
        recompute,
        functools.partial(form_bands, machine=machine),
        functools.partial(outline, machine=machine),  # from here on, only tasks compute arrays
        fuse_in_blocks,
        accumulate_in_place,
        update_states_in_place,
        sink_loops,
        widen_scalar_loops,
        functools.partial(fuse_paddings, machine=machine),
        prune,
        form_waves,
    ]


def optimise(function: Function, machine: Machine) -> Function:
    for step in passes(machine):
        function = step(function)
    return function
