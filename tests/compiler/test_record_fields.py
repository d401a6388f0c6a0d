"""Random programs on the columns of narrow arrays, against NumPy, beside pages that cannot be touched."""

import random

import numpy as np
import pytest
from kernel_tools import ARCHS, check_against_numpy, kernel, whole_numbers
from layouts import LAYOUTS, laid_out
from test_memory_safety import check_fenced


def program(rng, width):
    """Statements in one block, which read some columns of `x` and `out`, and write some or all of `out`'s."""

    def value():
        return " - ".join(f"{rng.choice(['x', 'x', 'out'])}[:, {rng.randrange(width)}]" for _ in range(2))

    written = rng.sample(range(width), rng.choice([width, width, width - 1])) + [0] * rng.randrange(2)
    lines = "".join(f"    out[:, {column}] = {value()} + shared\n" for column in written)
    joined = ", ".join(f"x[:, {k} : {k + 1}] * x[:, :1]" for k in rng.choices(range(width), k=rng.randint(2, 6)))
    return f"for _ in tg.spmd(1):\n    shared = {value()}\n{lines}return tg.concat([{joined}], 1)"


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(24))
def test_random_fields(seed):
    rng = random.Random(seed)
    width, dtype = rng.choice([2, 3, 3, 4, 5, 9, 16, 17]), rng.choice([np.float32, np.int64, np.int16, np.int8])
    calls = [[whole_numbers(rows, width, dtype=dtype, seed=k) for k in range(2)] for rows in (1, 64, 131)]
    body = program(rng, width)
    check_fenced("x, out: Mut", body, calls, ARCHS[seed % len(ARCHS)])
    check_against_numpy("x, out: Mut", body, calls[-1:], lambda x: laid_out(x, LAYOUTS[seed % len(LAYOUTS)])[0])


def test_taps_that_reach_into_the_next_record():
    body = "return x[:-2:2] + 2 * x[1:-1:2] - x[2::2], x[4::3] * x[2:-2:3]"
    check_fenced("x", body, [[whole_numbers(size)] for size in (5, 33, 65, 101)])


def test_whole_records_are_stored_in_whole_registers():
    body = "y = x[:, 0] * x[:, 1]\nreturn tg.concat([(y + x[:, k])[:, None] for k in range(3)], 1)"
    loops = kernel("x", body).compile(whole_numbers(9000, 3)).text("loops")
    assert "spread" not in loops and "shuffle" in loops
