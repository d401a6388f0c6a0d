"""Tiles that a loop updates and then reduces: against NumPy, whether or not they can stay in place."""

import numpy as np
import pytest
from kernel_tools import NUMPY, assert_same, function, kernel, whole_numbers
from test_passes import MACHINE, traced

from tegula.ir.stmt import Let, walk
from tegula.passes.pipeline import optimise

STEPS = {
    "one update": "s = s + u\ny = tg.sum(s * u, 0)",
    "two updates": "s = -s\ns = s + tg.sum(s * u, 0) * u\ny = tg.sum(s * u, 0)",
    "by rows": "s = u - s\ny = tg.sum(tg.row_sum(s) * u, 0)",
    "a product": "s = s + u\ny = tg.sum(u @ (u.T @ s), 0)",
    "the old value is read later": "n = s + u\ny = tg.sum(n, 0) + tg.sum(s * n, 0)\ns = n",
    "the old value is added later": "n = s * u\ny = tg.sum(n, 0)\ns = n + s + y",
    "the first step is read later": "n = s + u\ns = n + tg.sum(n, 0)\ny = tg.sum(n * s, 0)",
    "from its reverse": "s = s[::-1] + u\ny = tg.sum(s * u, 0)",
    "into its reverse": "n = s + u\ny = tg.sum(n * u, 0)\ns = n[::-1] - y",
    "swapped": "n = s + u\ny = tg.sum(n * r, 0)\ns, r = r, n",
    "in both": "s = s + r + u\ny = tg.sum(s, 0)\nr = s",
    "in a branch": "s = s + u\ny = tg.sum(s, 0)\nif t % 2:\n    r = s - r\n    y = y + tg.sum(r, 0)",
}


def looped(step):
    start = "for b in tg.spmd(x.shape[0]):\n    s, r = x[b, 0] * 1, x[b, 1] * 1\n    for t in range(x.shape[1]):\n"
    lines = ["u = x[b, t] * 1", *step.splitlines(), "out[b, t] = y"]
    return start + "".join(f"        {line}\n" for line in lines)


def on_tiles(step):
    body = looped(step)
    for t in "01t":
        body = body.replace(f"x[b, {t}] * 1", f"tg.load(x, [b, {t}, 0, 0], [x.shape[2], x.shape[3]])")
    return body


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_against_numpy(step):
    for rows, columns in (5, 70), (16, 16):
        x, ours, theirs = whole_numbers(2, 3, rows, columns), *np.zeros((2, 2, 3, columns), np.float32)
        kernel("x, out: Mut", on_tiles(step))(x, ours)
        function("x, out", looped(step), NUMPY)(x, theirs)
        assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["one update", "two updates", "by rows"])
def test_the_state_has_no_second_copy(name):
    arguments = [whole_numbers(2, 3, 5, 70), whole_numbers(2, 3, 70)]
    _, trace, _ = traced(function("x, out: Mut", on_tiles(STEPS[name])), arguments)
    body = optimise(trace.function, MACHINE).body.body
    computed = [stmt.var for stmt in walk(body) if isinstance(stmt, Let) and stmt.value]
    assert [5, 70] not in ([size.value for size in var.shape] for var in computed)
