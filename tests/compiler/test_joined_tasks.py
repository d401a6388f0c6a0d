"""Stores to different parts of one tensor that share a task, one after another or in a loop."""

import pytest
from kernel_tools import assert_same, check_against_numpy, function, kernel, whole_numbers
from test_passes import MACHINE, traced
from test_short_rows import tasks

import tegula as tg
from tegula.ir.stmt import Wave
from tegula.passes.pipeline import optimise

SHAPES = (5, 301, 203), (3, 2, 5), (4, 1, 20_001)


@pytest.mark.parametrize(
    ("step", "is_sunk"),
    [
        ("out[d] = tg.sum(x * d, 0)", True),
        ("out[d] = tg.sum(x * x[d, 0, 0], 0)", True),
        ("out[d] = tg.sum(x * out[0, 0, 0], 0)", False),
        ("out[0] += tg.amax(x * d, 0)", True),
        ("out[d] = tg.sum(x, 0) + out[0, ::-1]", False),  # other blocks have written those rows
        ("out[0, d : d + x.shape[1] - 2] = tg.sum(x[:, 2:] * d, 0)", False),  # a block's rows move on
    ],
)
def test_a_loop_around_one_task(step, is_sunk):
    body = f"for d in range(x.shape[0] - 2):\n    {step}"
    calls = [[whole_numbers(*shape), whole_numbers(*shape, seed=1)] for shape in [(5, 301, 203), (3, 2, 5), (2, 4, 5)]]
    check_against_numpy("x, out: Mut", body, calls)
    optimised = optimise(traced(function("x, out: Mut", body), calls[0])[1].function, MACHINE)
    assert any(isinstance(stmt, Wave) for stmt in optimised.body.body) == is_sunk


def test_a_moved_loop_still_checks_each_step():
    x = whole_numbers(*SHAPES[0])
    with pytest.raises(tg.BoundsError, match="index 5 "):
        kernel("x, out: Mut, n", "for d in range(n):\n    out[d] = tg.sum(x, 0)")(x, x.copy(), 6)


def test_many_parts_along_the_last_axis_take_one_task():
    body = "return tg.concat([x[k % 3, :, :, None] * 2 for k in range(7)], 2)"
    check_against_numpy("x", body, calls := [[whole_numbers(*shape)] for shape in SHAPES])
    assert tasks("x", body, calls[0]) == 1


IN_A_BLOCK = "for i in tg.spmd(x.shape[1]):\n    y = x[0, i] * x[1, i]; out[0, i] = y; "
PLANES = {
    "stacked": ("y = x[0] * x[1]\nreturn tg.concat([(y * k - x[2])[None] for k in range(6)], 0)", 1),
    "read back": (IN_A_BLOCK + "out[1, i] = out[0, i] * y; out[0, i] = out[1, i] - out[2, i]; out[2, i] = y", 1),
    "read elsewhere": (IN_A_BLOCK + "out[1, i] = out[0, i, ::-1] * y", 1),
    "chosen at run time": (IN_A_BLOCK + "out[1, i] = out[x.shape[0] % 2, i, ::-1] * y", 1),
    "rolled both ways": (
        "y = x[0] + tg.concat([x[0, -1:], x[0, :-1]], 0) + tg.concat([x[0, 1:], x[0, :1]], 0)\n"
        "return y + tg.concat([y[:, -1:], y[:, :-1]], 1) * tg.concat([y[:, 1:], y[:, :1]], 1)",
        1,
    ),
}


@pytest.mark.parametrize(("body", "count"), PLANES.values(), ids=PLANES)
def test_planes_that_share_work(body, count):
    check_against_numpy("x, out: Mut", body, calls := [[whole_numbers(*n), whole_numbers(*n, seed=1)] for n in SHAPES])
    assert count is None or tasks("x, out: Mut", body, calls[0]) == count


def test_a_long_program_is_one_task():
    body = "a, b = x[0], x[1]\n" + "a, b = b - a * 0, -a\n" * 90 + "return a, b"
    check_against_numpy("x", body, calls := [[whole_numbers(*SHAPES[0])]])
    assert tasks("x", body, calls[0]) == 1


def test_a_sorted_part_that_a_later_store_changes():
    body = "out[:, :4] = tg.sort(x)[0]\nout[:, 2:6] = out[:, :4] * 2\nreturn out[:, :4] + 1"
    x, out = whole_numbers(5000, 4), whole_numbers(5000, 6)
    expected = kernel("x, out: Mut", body).on("interpret")(x, changed := out.copy())
    assert_same([kernel("x, out: Mut", body)(x, out), out], [expected, changed])


def test_loops_over_taps_that_share_only_a_few_channels():
    body = """
    n, (C, H, W) = k.shape[0], x.shape
    across, both = tg.full([C, H, W - n + 1], 0.0), tg.full([C, H - n + 1, W - n + 1], 0.0)
    for j in range(n):
        across += x[:, :, j : j + W - n + 1] * k[j]
    for i in range(n):
        both += across[:, i : i + H - n + 1] * k[i]
    return both
    """
    check_against_numpy("x, k", body, calls := [[whole_numbers(2, 301, 203), whole_numbers(n)] for n in (5, 1)])
    assert tasks("x, k", body, calls[0]) == 2
