"""Random traffic through pipes gives what a plain simulation gives, or an error where that has one."""

import random

import numpy as np
import pytest
from pipe_protocols import COLUMNS, ROWS, ProtocolError, random_program, simulate, source

import tegula as tg

CALLS = [(4, 3, 1), (4, 0, 0), (3, 5, 2), (2, 1, 3), (1, 4, 0), (4, 2, 5)]  # rows, n and m


def outcome(function, *args):
    try:
        return function(*args).tolist()
    except (ProtocolError, tg.DeadlockError, tg.BorrowError):
        return "error"


def check(seed, jit, module_from):
    program, slots = random_program(random.Random(seed))
    function = jit(module_from(source(program, slots)).kernel)

    def run(x, n, m):
        function(x, out := np.zeros((2, *x.shape), x.dtype), n, m)
        return out

    x = np.arange(ROWS * COLUMNS, dtype=np.int32).reshape(ROWS, COLUMNS)
    expected = [outcome(simulate, program, slots, x[:rows], n, m) for rows, n, m in CALLS]
    got = [outcome(run, x[:rows], n, m) for rows, n, m in CALLS]
    if got != expected:  # a statement that fails whenever it runs is refused even for calls that would not reach it
        assert "error" in expected, source(program, slots)
        with pytest.raises((tg.DeadlockError, tg.BorrowError)):
            function.compile(x, np.zeros((2, *x.shape), x.dtype), 0, 0)
    return expected


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(24))
def test_random_protocols(seed, jit, module_from):
    check(seed, jit, module_from)
