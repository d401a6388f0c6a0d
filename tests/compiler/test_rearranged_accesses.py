"""Accesses that the CPU rearranges: plain atomics, widened loops, tiles by rows, and gathers."""

import os

import numpy as np
import pytest
from kernel_tools import ARCHS, check_against_numpy, kernel, whole_numbers

import tegula as tg
from tegula.passes import private_totals
from tegula.schedule import interleaving


def loops_of(compiled, *arguments):
    return compiled.compile(*arguments).text("loops")


@pytest.mark.parametrize(
    ("grid", "row", "height", "is_atomic"),
    [
        ("i, k in tg.spmd(200, 1)", "i * 4", 4, False),
        ("i, k in tg.spmd(200, 3)", "i * 4", 4, False),  # the blocks for one i take turns
        ("k, i in tg.spmd(3, 200)", "796 - i * 4", 4, False),
        ("i, k in tg.spmd(200, 2)", "i * 4 + k * 2", 2, False),
        ("i, k in tg.spmd(200, 1)", "i * 4", 5, True),
        ("i, k in tg.spmd(200, 3)", "i * 4 + k", 4, True),
        ("i, k in tg.spmd(200, 1)", "i // 2 * 4", 4, True),
        ("i, k in tg.spmd(1, 200)", "i * 4", 4, True),
    ],
)
def test_atomics_are_plain_only_where_blocks_cannot_meet(grid, row, height, is_atomic, monkeypatch):
    monkeypatch.setattr(private_totals, "_LARGEST", 0)  # copies would spare the atomics of blocks that do meet
    body = f"for {grid}:\n    tg.store(tg.load(x, [i + k, 0], [{height}, 400]), [{row}, 0], out, atomic='add')"
    compiled, x, out = kernel("x, out: Mut", body), whole_numbers(300, 390), whole_numbers(810, 390)
    expected, (names, counts) = out.copy(), grid.split(" in tg.spmd")
    for block in np.ndindex(eval(counts)):
        at = dict(zip(names.split(", "), block))
        expected[eval(row, at) :][:height] += x[at["i"] + at["k"] :][:height]
    compiled(x, out)
    np.testing.assert_array_equal(out, expected)
    assert ("cmpxchg" in compiled.compile(x, out).text("llvm")) == is_atomic


@pytest.mark.parametrize(("kind", "reference"), [("add", np.add), ("max", np.maximum)])
def test_atomic_updates_of_rows_that_are_looked_up(kind, reference):
    body = f"""
        for i, j in tg.spmd(len(ids), 2):
            tg.store(tg.load(x, [i, j * 64], [64]) * 2, [ids[i], j * 64], out, atomic="{kind}")
    """
    compiled, x, out = kernel("x, ids, out: Mut", body), whole_numbers(2000, 96), whole_numbers(3001, 96)
    ids, expected = np.random.default_rng(0).integers(0, 500, 2000) * 3, out.copy()
    reference.at(expected, ids, x * 2)
    compiled(x, ids, out)
    np.testing.assert_array_equal(out, expected)
    assert "cmpxchg" not in compiled.compile(x, ids, out).text("llvm") or os.cpu_count() > 16
    ids[1500] = -1
    with pytest.raises(tg.BoundsError, match="index -1 "):
        compiled(x, ids, out)


@pytest.mark.parametrize(
    ("step", "is_widened"),
    [
        ("out[k + at] = x[k] * 2 + k", True),
        ("out[n - 1 - k] += x[2 * k] - x[at]", True),
        ("out[k] = k % 3\n        x[k] = 5", True),
        ("out[k + 1] = out[k] + x[k]", False),
        ("out[k] = out[0] + 1", False),
        ("out[at] += x[k]", False),
        ("out[k] = x[k // 2]", False),
        ("kept = x[k]\n        x[k] = out[k]\n        out[k] = kept", False),
    ],
)
def test_loops_over_single_elements(step, is_widened):
    parameters, body = "x: Mut, out: Mut, n, at", f"for _ in tg.spmd(1):\n    for k in range(n):\n        {step}"
    calls = [[whole_numbers(300), whole_numbers(200), n, 7] for n in (0, 1, 37, 150)]
    check_against_numpy(parameters, body, calls)
    assert ("x float>" in kernel(parameters, body).compile(*calls[-1]).text("llvm")) == is_widened


def test_a_widened_loop_reports_its_first_bad_index():
    compiled = kernel(
        "x, out: Mut, at", "for _ in tg.spmd(1):\n    for k in range(len(x)):\n        out[k + at] = x[k]"
    )
    for at, bad in (70, 100), (-3, -3), (2**63 - 5, 2**63 - 5):
        with pytest.raises(tg.BoundsError, match=f"index {bad} "):
            compiled(whole_numbers(50), whole_numbers(100), at)


def test_a_grid_of_single_elements():
    body = "for i, j in tg.spmd(x.shape[0], x.shape[1]):\n    out[i, j] = x[i, j] * 3 - i + j"
    compiled = kernel("x, out: Mut", body)
    for shape in (3, 9000), (2, 5), (2, 0):
        compiled(x := whole_numbers(*shape), out := np.empty_like(x))
        np.testing.assert_array_equal(out, x * 3 - np.arange(shape[0])[:, None] + np.arange(shape[1]))
    assert "x float>" in compiled.compile(whole_numbers(3, 9000), whole_numbers(3, 9000)).text("llvm")


TILE_BODIES = [
    ("tg.store(X + tg.load(out, at, [8, 64]), at, out)", True),
    ("tg.store(tg.part_max(X, tg.load(y, at, [8, 64])), at, out)", True),
    ("tg.store(tg.fillpad(X, 9.0), at, out)", True),
    ("tg.store(tg.fillpad_expand(X[:5, :63], 9.0, [8, 64]), at, out)", True),
    ("tg.store(tg.assemble(tg.full([8, 64], 1.0, tg.f32), X, [0, 0]), at, out)", True),
    ("tg.store(X * tg.array.get_element(tg.array.update_element(few, j % 4, 2.0), i % 4), at, out)", True),
    ("tg.store(X[4:], at, out); tg.store(X[:4], [i * 8 + 4, j * 64], out)", True),
    ("tg.store(X, at, out); tg.store(X[:4], [i * 8 + 2, j * 64], out)", False),
    ("t = tg.load(out, at, [8, 64]); tg.store(t[::-1], at, out)", False),
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("body", "is_interleaved"), TILE_BODIES)
def test_narrow_tiles_by_rows(body, is_interleaved, monkeypatch):
    monkeypatch.setattr(interleaving, "_LARGE", 1)
    head = "for i, j in tg.spmd(tg.cdiv(len(x), 8), tg.cdiv(x.shape[1], 64)):"
    start = "at = [i * 8, j * 64]; X = tg.load(x, at, [8, 64]); few = tg.array.create(4, tg.f32)"
    compiled = kernel("x, y, out: Mut", f"{head}\n    {start}\n    {body}")
    for shape in (3, 320), (24, 320), (21, 256), (19, 700):
        x, y, out = (whole_numbers(*shape, seed=seed) for seed in range(3))
        compiled.on("interpret")(x, y, expected := out.copy())
        compiled(x, y, out)
        np.testing.assert_array_equal(out, expected)
    assert ("row" in loops_of(compiled, x, y, out)) == is_interleaved


def test_a_wide_grid_of_which_only_the_edges_store():
    body = """
        for i, j in tg.spmd(count, tg.cdiv(x.shape[1], 64)):
            tg.store(tg.load(x, [i * 16, j * 64], [16, 64]), [i * 16, j * 64], out)
    """
    compiled, x = kernel("x, out: Mut, count: tg.Const[int]", body), whole_numbers(3, 64 * 600)
    for count in 1, 4:
        compiled(x, out := np.zeros_like(x), count)
        np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize("arch", ["host", ARCHS[-1]])
@pytest.mark.parametrize(("dtype", "index_type"), [("f4", "i8"), ("f4", "u1"), ("i1", "i4"), ("f8", "i2")])
def test_gathers_near_and_far(dtype, index_type, arch):
    random, calls = np.random.default_rng(0), []
    for rows, length, taken in (9, 250, 100), (40, 60, 64), (1500, 3, 3), (1100, 7, 2):
        x, index = random.integers(100, size=(rows, length)), random.integers(length, size=(rows, taken))
        index[::2].sort()
        calls.append([x.astype(dtype), index.astype(index_type)])
    check_against_numpy("x, index", "return tg.gather(x, index)", calls, arch=arch)


def test_each_index_of_short_rows_is_checked():
    compiled, x = kernel("x, index", "return tg.gather(x, index)"), whole_numbers(20_000, 3)
    for place in (0, 0), (5460, 2), (5461, 0), (19_999, 2):
        (index := np.zeros(x.shape, np.int64))[place] = 3
        with pytest.raises(tg.BoundsError, match="index 3 "):
            compiled(x, index)
