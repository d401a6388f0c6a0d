"""Scatters of short rows, whose work is listed a batch at a time. The last update of a place still wins."""

import numpy as np
import pytest
from kernel_tools import assert_same, kernel, whole_numbers


@pytest.mark.parametrize("width", [3, 16, 21, 512])
@pytest.mark.parametrize("atomic", [None, "add"])
def test_rows_that_go_to_a_large_tensor(width, atomic):
    scatter = kernel("x, rows, wanted, out: Mut", f"tg.mscatter(x, rows, out, wanted, {atomic!r})")
    random, height = np.random.default_rng(width), 2000 + 300_000 // width
    for count in 1025, 2048, 3001:
        x, rows = whole_numbers(count, width), random.integers(height, size=count)
        wanted, out = random.random(count) < 0.7, whole_numbers(height, width)
        rows[-50:], wanted[1024:2048] = rows[:50], False
        expected = out.copy()
        for row, values in zip(rows[wanted], x[wanted]):
            expected[row] = values + (expected[row] if atomic else 0)
        scatter(x, rows, wanted, out)
        assert_same(out, expected)
    assert "prefetch base=out" in scatter.compile(x, rows, wanted, out).text("loops")


@pytest.mark.parametrize("height", [9, 20_000])
def test_elements_that_go_down_their_columns(height):
    scatter = kernel("x, index, y", "return tg.scatter(x, index, y, 0)")
    for count, width in (0, 6), (5, 0), (683, 6), (1500, 21), (65, 128), (65, 129):
        index = np.random.default_rng(count).integers(height, size=(count, width))
        x, y = whole_numbers(height, width), np.arange(count * width, dtype=np.float32).reshape(count, width)
        expected = x.copy()
        for row, values in zip(index, y):
            expected[row, np.arange(width)] = values
        assert_same(scatter(x, index, y), expected)
