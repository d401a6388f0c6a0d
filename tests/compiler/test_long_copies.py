"""Plain copies of long stretches of memory are left to `memcpy`."""

import numpy as np
import pytest
from kernel_tools import assert_same, check_against_numpy, kernel

SHAPES = (1, 5000), (3, 1023), (3, 1024), (40, 300), (0, 5000), (5000, 0), (70, 17_000)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def with_gaps(x):
    return np.pad(x, [(0, 0), (1, 2)], constant_values=-1)[:, 1:-2]


@pytest.mark.parametrize("place", [np.copy, with_gaps])
@pytest.mark.parametrize(
    "body",
    [
        "out[...] = x",
        "out[1:, 1:] = x[:-1, :-1]",
        "out[...] = x[::-1]",
        "out[...] = x[:1]",
        "out[1:] = out[:-1]",
        "out[:, 1:] = out[:, :-1]",
        "return tg.concat([x, out], 0), tg.concat([x, out], 1)",
    ],
)
def test_copies_keep_to_their_rows(body, place):
    check_against_numpy("x, out: Mut", body, [[counting(*shape), -counting(*shape)] for shape in SHAPES], place)


def test_what_lies_between_the_rows_stays():
    copy, whole = kernel("x, out: Mut", "out[...] = x"), np.zeros((40, 5003), np.float32)
    copy(x := counting(40, 5000), whole[:, 1:-2])
    assert_same(whole, np.pad(x, [(0, 0), (1, 2)]))
    assert "copy target" in copy.compile(x, whole[:, 1:-2]).text("loops")
