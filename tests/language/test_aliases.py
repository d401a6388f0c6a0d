"""Names for tensors alias as they do in NumPy, or the program is refused: a write is never lost or misplaced."""

import random

import numpy as np
import pytest

import tegula as tg


def random_block(rng, depth):
    lines = []
    for _ in range(rng.randint(1, 3)):
        a, b, c = rng.choices("abc", k=3)
        kind = rng.choice(["name", "name", "compute", "compute", "write"] + ["control"] * 3 * (depth < 2))
        if kind == "name":
            lines.append(rng.choice([f"{a} = {b}", f"{a} = {b}[::-1]", f"{a} = out", f"{a}, {b} = {b}, {c}"]))
        elif kind == "compute":
            lines.append(rng.choice([f"{a} = {b} + {c}", f"{a} = {b} * 2", f"{a} = {b} if n > 1 else {c} + 1"]))
        elif kind == "write":
            lines.append(rng.choice([f"{a} += {b}", f"{a}[0] = {b}[1] + 1", f"out[...] = {b} + 1"]))
        else:
            header = rng.choice(["if n > 1:", "if n % 2:", "for _ in range(n):", "for _ in range(2):"])
            lines += [header, *(f"    {line}" for line in random_block(rng, depth + 1))]
    return lines


def random_source(seed):
    rng = random.Random(seed)
    lines = ["a, b, c = out + 1, out + 2, out + 3", *random_block(rng, 0), *random_block(rng, 0)]
    lines.append(f"return [{', '.join(f'{name} + 0' for name in rng.sample('abc', rng.randint(0, 2)))}]")
    return "import tegula as tg\ndef f(out: tg.Mut[tg.Tensor], n):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("batch", range(4))
def test_random_aliases(jit, module_from, batch):
    accepted = 0
    for seed in range(15 * batch, 15 * (batch + 1)):
        function = module_from(source := random_source(seed)).f
        compiled = jit(function)
        try:
            for n in range(4):
                got, expected = np.arange(0, 30, 10), np.arange(0, 30, 10)
                assert np.array_equal([*compiled(got, n), got], [*function(expected, n), expected]), source
            accepted += 1
        except tg.CompileError as error:
            assert "another name" in error.message, source
    assert accepted >= 8
