"""Tensors of three or more axes, whose short ones are merged wherever all their memory allows."""

import itertools

import numpy as np
import pytest
from kernel_tools import check_against_numpy, kernel, whole_numbers

SHAPES = (140, 3, 5, 7), (2, 150, 1, 3), (131, 2, 40, 33), (130, 0, 2, 2), (0, 3, 2, 2)


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim == 4 else x.copy()


def with_gaps(x):
    return np.pad(x, [(0, 1)] * x.ndim, constant_values=1)[(slice(-1),) * x.ndim]


LAYOUTS = np.copy, channels_last, with_gaps


@pytest.mark.sampled(9)
@pytest.mark.parametrize("place", LAYOUTS)
@pytest.mark.parametrize(
    "axes", [axes for count in (1, 2, 3) for axes in itertools.combinations(range(4), count)], ids=str
)
def test_reductions(axes, place):
    calls = [(whole_numbers(*shape), whole_numbers(shape[1], 1, 1)) for shape in SHAPES]
    check_against_numpy("x, y", f"return tg.sum(x * y, {axes}), tg.sum(x[::-1], {axes})", calls, place)


@pytest.mark.sampled(9)
@pytest.mark.parametrize("place", LAYOUTS)
@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_transposes(order, place):
    xs = [np.arange(np.prod(shape), dtype=np.int32).reshape(shape) for shape in SHAPES]
    calls = [(x, np.zeros(x.transpose(order).shape, np.int32)) for x in xs]
    check_against_numpy("x, out: Mut", f"out[...] = tg.permute(x, {order}) + 1", calls, place)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("place", LAYOUTS)
@pytest.mark.parametrize("axis", range(4))
def test_gathers(axis, place):
    random, calls = np.random.default_rng(axis), []
    for shape in SHAPES[:3]:
        others = [5 if k == axis else size for k, size in enumerate(shape)], [5 if k == axis else 1 for k in range(4)]
        calls.append([whole_numbers(*shape), *(random.integers(shape[axis], size=size) for size in others)])
    body = f"return tg.gather(x, index, {axis}), tg.gather(x, chosen, {axis})"
    check_against_numpy("x, index, chosen", body, calls, place)


def test_a_long_first_axis_is_summed_in_bands():
    """Blocks that each took one position along it would write as many partial sums as there are elements."""
    total, x = kernel("x", "return tg.sum(x, 0)"), with_gaps(whole_numbers(640, 50, 7, 7))
    assert total.workspace_size(x) < x.nbytes // 8
