"""Arguments that share memory."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import tegula as tg
from tegula.runtime import borrows

Out = tg.Mut[tg.Tensor]


def increment(x, out: Out):
    out[...] = x + 1


def reverse(x, out: Out):
    for i in range(x.shape[0]):
        out[i] = x[x.shape[0] - 1 - i]


def fill_both(a: Out, b: Out):
    a[...] = 1
    b[...] = 2


def fill(out: Out):
    out[...] = 1


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("source, destination", [(0, 0), (0, 500), (500, 0), (0, 1), (0, 1000)])
def test_an_overlapped_input_is_read_as_it_was(jit, wrap, source, destination):
    for function, model in (jit(increment), lambda x: x + 1), (jit(reverse), lambda x: x[::-1].copy()):
        memory = np.arange(2000.0)
        expected = memory.copy()
        expected[destination:][:1000] = model(memory[source:][:1000])
        function(wrap(memory)[source:][:1000], out=wrap(memory)[destination:][:1000])
        np.testing.assert_array_equal(memory, expected)


def test_a_captured_tensor_counts_as_an_input(jit):
    table = np.arange(6.0)

    def backwards(out: Out):
        reverse(table, out)

    jit(backwards)(table)
    assert table.tolist() == [5, 4, 3, 2, 1, 0]


def random_view(random, memory, shape):
    """A view with random strides, and the index of each of its elements."""
    strides = random.integers(-7, 8, len(shape))
    offsets = np.tensordot(strides, np.indices(shape), 1)
    offsets += random.integers(0, 12) - offsets.min()
    return as_strided(memory[offsets.flat[0] :], shape, strides * memory.itemsize), offsets


def test_random_views_follow_the_rules(jit, pytestconfig):
    random, increments, fills = np.random.default_rng(0), jit(increment), jit(fill_both)
    seen = set()
    for _ in range(250 if pytestconfig.option.full else 50):
        memory, shape = np.arange(64.0), tuple(random.integers(2, 4, 2))
        (a, at), (b, bt) = (random_view(random, memory, shape) for _ in range(2))
        expected = memory.copy()
        if len(set(bt.flat)) == bt.size:
            expected[bt] = memory[at] + 1
            increments(a, b)
        else:
            with pytest.raises(tg.BorrowError, match="overlaps itself"):
                increments(a, b)
        np.testing.assert_array_equal(memory, expected)
        distinct = len({*at.flat, *bt.flat}) == 2 * at.size
        if distinct:
            expected[at], expected[bt] = 1, 2
            fills(a, b)
        else:
            with pytest.raises(tg.BorrowError):
                fills(a, b)
        np.testing.assert_array_equal(memory, expected)
        seen.add(distinct)
    assert seen == {False, True}


def test_interleaved_views_are_neither_refused_nor_copied(jit, monkeypatch):
    monkeypatch.setattr(borrows, "set_aside", None)
    memory = np.zeros((3, 4))
    jit(fill_both)(memory[:, ::2], memory[:, 1::2])
    jit(increment)(memory[:, 1:2], memory[:, 2:3])
    assert memory.tolist() == [[1, 2, 3, 2]] * 3


def test_two_mut_arguments_are_named(jit):
    function, memory = jit(fill_both), np.zeros(8)
    function(np.zeros(4), np.zeros(4))
    with pytest.raises(tg.BorrowError, match="a and b are both Mut") as caught:
        function(memory[:4], memory[3:7])
    assert caught.value.location.text.startswith("def fill_both") and not memory.any()


def test_empty_tensors_share_nothing(jit):
    memory = np.zeros(8)
    jit(fill_both)(memory[4:4], memory)
    assert memory.tolist() == [2] * 8


def test_what_is_not_writable_is_refused(jit):
    function = jit(fill)
    function(np.zeros(4, np.float32))
    for out in np.frombuffer(bytes(16), np.float32), torch._neg_view(torch.zeros(4)):
        with pytest.raises(tg.BorrowError, match="not writable"):
            function(out)
    with pytest.raises(tg.BorrowError, match="overlaps itself"):
        function(torch.zeros(1).expand(4))


def test_a_pair_too_hard_to_decide_is_taken_to_overlap(jit, monkeypatch):
    monkeypatch.setattr(borrows, "_WORK", 0)
    memory = np.zeros(8)
    with pytest.raises(tg.BorrowError, match="may share"):
        jit(fill_both)(memory[::2], memory[1::2])
