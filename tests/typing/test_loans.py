"""Calls within compiled code treat arguments that share memory as a call from Python does."""

import contextlib
import itertools
import random
import types

import numpy as np
import pytest

import tegula as tg


def shift(source: tg.Tensor, target: tg.Mut[tg.Tensor]):
    for i in range(len(target)):
        target[i] = source[i] + 100


def clear_both(a: tg.Mut[tg.Tensor], b: tg.Mut[tg.Tensor]):
    a[...] = 0
    b[...] = 0


def test_a_read_only_argument_is_as_if_copied_first(jit):
    @jit
    def moved(x: tg.Mut[tg.Tensor], start, to):
        shift(x[start : start + 4], x[to : to + 4])

    for start, to in (0, 1), (1, 0), (2, 2), (0, 4):
        got, expected = np.arange(8), np.arange(8)
        moved(got, start, to)
        expected[to : to + 4] = np.arange(start, start + 4) + 100
        assert got.tolist() == expected.tolist()


def test_nothing_is_copied_that_need_not_be():
    def double(x: tg.Tensor, out: tg.Mut[tg.Tensor], i: int):
        tg.store(tg.load(x, [i * 2], [2]) * 2, [i * 2], out)

    @tg.jit
    def in_place(x: tg.Mut[tg.Tensor]):
        for i in tg.spmd(tg.cdiv(len(x), 2)):
            double(x, x, i)  # a copy of all of x would race with the other blocks

    in_place.on("interpret")(x := np.arange(5))
    assert x.tolist() == [0, 2, 4, 6, 8]


def test_a_nested_function_may_write_what_it_closes_over(jit):
    @jit
    def spread(x: tg.Mut[tg.Tensor]):
        def put(row: tg.Tensor):
            x[0] = row

        put(x[1])
        x[1] = 0  # and the caller has its permissions back

    spread(x := np.arange(4).reshape(2, 2))
    assert x.tolist() == [[2, 3], [0, 0]]


def test_mut_views_are_refused_just_when_they_share_elements():
    @tg.jit
    def clear(x: tg.Mut[tg.Tensor], a, b, step: tg.Const[int]):
        clear_both(x[a[0] : a[1], a[2] : a[3] : step], x[b[0] : b[1], b[2] : b[3] : step])

    rng, outcomes = random.Random(0), set()
    for _ in range(60):
        x, step = np.ones((4, 7)), rng.choice([1, 2, 3])
        a, b = ((rng.randint(0, 2), rng.randint(1, 4), rng.randint(0, 4), rng.randint(2, 7)) for _ in range(2))
        shared = np.shares_memory(*(x[s[0] : s[1], s[2] : s[3] : step] for s in (a, b)))
        try:
            clear.on("cpu")(x, a, b, step)
            assert not shared, (a, b, step)
        except tg.BorrowError:
            assert shared and x.all(), (a, b, step)
        outcomes.add(shared)
    assert outcomes == {False, True}


@pytest.mark.parametrize("steps", [(1, 3), (2, 3), (4, -6), (-5, 2)], ids=str)
def test_mut_views_with_different_steps(steps):
    @tg.jit
    def clear(x: tg.Mut[tg.Tensor], a, b, steps: tg.Const[tuple]):
        clear_both(x[a[0] : a[1]][:: steps[0]], x[b[0] : b[1]][:: steps[1]])

    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        x, a, b = np.ones(24), *(sorted(rng.sample(range(25), 2)) for _ in range(2))
        outcomes.add(shared := np.shares_memory(x[slice(*a)][:: steps[0]], x[slice(*b)][:: steps[1]]))
        with pytest.raises(tg.BorrowError) if shared else contextlib.nullcontext():
            clear.on("cpu")(x, a, b, steps)
    assert outcomes == {False, True}


def test_mut_views_that_have_been_reshaped():
    @tg.jit
    def clear(x: tg.Mut[tg.Tensor], a, b):
        clear_both(x[a[0] : a[1]].reshape(-1, 2, 3), x.reshape(-1)[b[0] : b[1]].reshape(-1, 2).T)

    rng, outcomes = random.Random(0), set()
    for _ in range(100):
        x, a, b = np.ones((6, 6)), sorted(rng.sample(range(7), 2)), sorted(rng.sample(range(0, 37, 2), 2))
        outcomes.add(shared := np.shares_memory(x[slice(*a)], x.ravel()[slice(*b)]))
        with pytest.raises(tg.BorrowError) if shared else contextlib.nullcontext():
            clear.on("cpu")(x, a, b)
    assert outcomes == {False, True}


as_type = tg.reinterpret_view
VIEWS = {
    "halves of heads": lambda x, s: x.reshape(-1, 3, 4)[s[0] : s[1], :, s[2] : s[2] + 2],
    "columns of sixes": lambda x, s: x.reshape(-1, 6)[s[0] :: 3, s[2] : s[2] + s[1]],
    "every fifth": lambda x, s: x.reshape(-1)[s[0] + s[2] :][: 12 * s[1] : 5],
    "turned": lambda x, s: x.reshape(-1, 2 * s[3])[::-2, s[2] : s[2] + 1].T[:, s[0] :],
    "bytes": lambda x, s: as_type(x, tg.u8)[s[0] :: 2, 5 * s[2] : 5 * s[2] + 3 * s[1]],
    "floats": lambda x, s: as_type(x[:, s[0] :: 3], tg.f32)[s[1] :: 2, s[2] :],
    "pairs": lambda x, s: as_type(x[s[0] :, 2:], tg.i64)[: s[1], s[2] :: 3],
}


def in_numpy(view):
    return types.FunctionType(view.__code__, {"as_type": lambda x, dtype: x.view(dtype.numpy), "tg": tg})


@pytest.mark.parametrize(
    "names", list(zip(VIEWS, [*VIEWS][1:] + [*VIEWS][:1])) + [(name,) * 2 for name in VIEWS], ids=str
)
def test_mut_views_of_different_shapes_and_types_with_gaps(names):
    first, second = map(VIEWS.get, names)

    @tg.jit
    def clear(x: tg.Mut[tg.Tensor], a, b):
        clear_both(first(x, a), second(x, b))

    rng, outcomes = random.Random(0), set()
    for _ in range(150):
        x, (a, b) = np.ones((6, 12), np.int32), [(*rng.choices(range(4), k=3), rng.choice([2, 3])) for _ in "ab"]
        outcomes.add(shared := np.shares_memory(in_numpy(first)(x, a), in_numpy(second)(x, b)))
        with pytest.raises(tg.BorrowError) if shared else contextlib.nullcontext():
            clear.on("cpu")(x, a, b)
    assert outcomes == {False, True}


def test_reshaped_views_are_searched_in_a_block_on_each_target(jit):
    @jit
    def clear(x: tg.Mut[tg.Tensor], start):
        for i in tg.spmd(len(x)):
            clear_both(x[i].reshape(-1, 4)[:, 0], x[i].reshape(-1, 6)[:, start])

    clear(x := np.ones((3, 24)), 1)
    assert x.sum(1).tolist() == [14] * 3
    with pytest.raises(tg.BorrowError, match="share elements"):
        clear(x, 2)


def test_mut_tensors_picked_from_different_lists():
    @tg.jit
    def clear(xs: list[tg.Mut[tg.Tensor]], i, j):
        clear_both(xs[i][1:], [xs[2], xs[0]][j][:2])

    for i, j in itertools.product(range(3), range(2)):
        with pytest.raises(tg.BorrowError) if (i, j) in ((2, 0), (0, 1)) else contextlib.nullcontext():
            clear.on("cpu")(list(np.ones((3, 4))), i, j)


def test_an_async_helper_is_refused(jit):
    async def doubled(x):
        return x * 2

    with pytest.raises(tg.CompileError, match="doubled is async"):
        jit(lambda x: doubled(x))(np.ones(2))


def test_owned_may_be_written_and_handed_back(jit):
    def bumped(x: tg.Owned[tg.Tensor]):
        x += 1
        return x

    @jit
    def twice(x: tg.Owned[tg.Tensor]):
        x = bumped(x)
        return bumped(x)

    assert twice(x := np.zeros(2)) is x and x.tolist() == [2, 2]


def test_owned_arguments_must_be_writable_and_disjoint(jit):
    @jit
    def f(a: tg.Owned[tg.Tensor], b: tg.Owned[tg.Tensor]):
        a[...] = b

    x = np.zeros(4)
    for arguments in (x, x), (np.broadcast_to(x, 4), x + 1):
        with pytest.raises(tg.BorrowError):
            f(*arguments)


def test_borrows_reach_into_containers_and_starred_parameters(jit):
    def fill(*parts: tg.Mut[tg.Tensor]):
        for part in parts:
            part[...] = 1

    def f(x, outs: list[tg.Mut[tg.Tensor]], wrong: tg.Const[bool]):
        fill(*outs, x if wrong else x + 1)

    x, *outs = np.zeros((3, 2))
    jit(f)(x, outs, False)
    assert np.all(outs) and not x.any()
    with pytest.raises(tg.BorrowError, match=r"parts\[2\] as Mut"):
        jit(f)(x, outs, True)
