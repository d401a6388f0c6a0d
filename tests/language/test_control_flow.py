"""Scalars and control flow mean what they mean in Python: each function also runs undecorated."""

import itertools
import math
import random

import numpy as np
import pytest

import tegula as tg


def search(n):
    for i in range(2, n):
        if n % i == 0:
            break
    else:
        return -1
    return n // 2


def collatz(n):
    steps = 0
    while n > 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    else:
        steps = -steps
    return steps


def endless_but_for_return(n):
    while True:
        n += 3
        if n % 5 == 0:
            return n


def short_circuits(n):
    return (n != 0 and 12 // n > 2), (n == 0 or 7 % n), not n, 0 < n < 5 // (n or 1), n in (1, 3), n not in [2]


def swaps(n):
    a, (b, c), *rest = 0, (1, n), 3, 4
    for _ in range(n):
        a, b, c = b, c, a + b
    return a, b, c, sum(rest)


def carried_tuple(n):
    state = (0, 1.5, (True, n))
    for i in reversed(range(n)):
        state = (state[0] + i, state[1] * 2, (not state[2][0], i))
    return state


def first_set_in_the_loop(n):
    current = n
    for i in range(1000):
        previous = current
        current = (current * 3 + i) % 17
    return previous, current


def becomes_float(n):
    total = 0
    for i in range(n):
        total += i / 4
    return total


def iterators(n):
    total = 0
    for k, (i, j) in enumerate(zip(range(n), range(9, 0, -2)), 1):
        total += k * i - j
    return total, [i * n for i in range(4) if i != 2], sum(i * j for i in (1, n) for j in (2, 3)), len(range(n, 9, 2))


def built_ins(n):
    x = n / 4
    whole = int(x), round(x), math.floor(x), math.ceil(x), math.trunc(x), abs(n), divmod(n, -3), pow(n, 3), 2 ** abs(n)
    chosen = min(n, 2), max(n, 1, -n), max(x, 0.5), min([x, n]), any([n > 3, n < 0]), all((n, x)), bool(x), float(n)
    return whole, chosen, x // 0.75, x % -0.75, n << 2, n >> 1, ~n, n ^ 5, +n, True + (n > 0), isinstance(n, int)


def early_returns_in_a_helper(n):
    def sign(x):
        if x < 0:
            return -1
        if x > 0:
            return 1
        return 0

    total = 0
    for i in range(-2, n):
        total += sign(i) * 2
    return total


def long_constant_loops(n):
    total = 0
    for i in range(100):
        for j in range(100):
            total += i * j
    count = 0
    while count < 5000:
        count += 1
    return total + count + n


def loops_that_make_constants(n):
    width, sizes = 1, []
    while width < 9:
        width *= 2
    for i in range(3):
        width += i
    for i in range(3):
        sizes += [i + 1]
    while len(sizes) < 5:
        sizes.append(n)
    return len((0,) * width), (width - 1).bit_length(), sizes


def breaks_out_of_an_unrolled_loop(n):
    found = -1
    for name, value in (("a", 1), ("b", 3), ("c", 5)):
        if name == "a" and n == 0:
            continue
        if value >= n:
            found = value
            break
    return found


def first_set_in_an_inner_loop(n):
    total = 0
    while total < n:
        for k in range(3):
            rolled = total + k
        for k in (1,):
            unrolled = rolled + k
        total += unrolled
    return total


def walrus_and_lambdas(n):
    scale = 2
    times = lambda x, extra=n: x * scale + extra  # noqa: E731
    scale = 3
    return times(m) if (m := n - 2) > 0 else times(1, extra=0)


def constant_recursion(n, depth: tg.Const[int] = 5):
    return 1 if depth == 0 else n * constant_recursion(n, depth - 1) + 1


FUNCTIONS = [
    *(search, collatz, endless_but_for_return, short_circuits, swaps, carried_tuple, becomes_float, iterators),
    *(built_ins, early_returns_in_a_helper, loops_that_make_constants, breaks_out_of_an_unrolled_loop),
    *(first_set_in_the_loop, first_set_in_an_inner_loop, walrus_and_lambdas, constant_recursion),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_as_in_python(jit, function):
    compiled = jit(function)
    for n in range(-7, 12):
        assert compiled(n) == function(n), n


def test_long_loops_on_constants_stay_loops(jit):
    assert jit(long_constant_loops)(1) == long_constant_loops(1)


def random_block(rng, depth, in_loop):
    def value():
        a, b = rng.choice("abcn"), rng.choice(["a", "b", "c", "n", "1", "3"])
        return rng.choice([f"({a} + {b}) % 7", f"({a} * {b} + 1) % 5", f"({a} or {b})", f"min({a}, {b})", b, "2"])

    def test():
        return rng.choice([f"{value()} > 2", f"{value()} == 1", f"{value()} and {value()} < 4", "a < b <= c"])

    def inner(header, loops=in_loop):
        return [header, *(f"    {line}" for line in random_block(rng, depth + 1, loops))]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["set", "set", "note"] + ["if", "if", "for", "while"] * (depth < 3) + ["leave"] * (depth > 0))
        if kind == "set":
            lines.append(f"{rng.choice('abc')} = {value()}")
        elif kind == "note":
            lines.append(f"out[0] = (out[0] * 3 + {value()}) % 1009")
        elif kind == "leave":
            return [*lines, rng.choice(["break", "continue"] * 2 * in_loop + ["return a, b, c"])]
        elif kind == "if":
            lines += inner(f"if {test()}:") + (inner(f"elif {test()}:") if rng.random() < 0.3 else [])
        elif kind == "for":
            items = rng.choice([f"range({value()})", "range(3)", "(1, a)", "range(n, 0, -2)", "()"])
            lines += inner(f"for {rng.choice('abc_')} in {items}:", True)
        else:
            header, *body = inner(f"while k{depth} < {rng.choice(['3', 'n', '2 and a'])}:", True)
            lines += [f"k{depth} = 0", header, f"    k{depth} += 1", *body]
        if kind in ("if", "for", "while") and rng.random() < 0.3:
            lines += inner("else:")
    return lines


@pytest.mark.parametrize("seed", range(30))
def test_random_control_flow(jit, module_from, seed):
    rng = random.Random(seed)
    lines = ["a, b, c = 0, 1, n", *random_block(rng, 0, False), *random_block(rng, 0, False), "return c, b, a"]
    source = "import tegula as tg\ndef f(n, out: tg.Mut[tg.Tensor]):\n" + "".join(f"    {line}\n" for line in lines)
    function = module_from(source).f
    compiled = jit(function)
    for n in range(6):
        got, expected = np.ones(1, np.int64), np.ones(1, np.int64)
        assert (compiled(n, got), got[0]) == (function(n, expected), expected[0]), f"n = {n}\n{source}"


def test_integer_division_floors(jit):
    divide = jit(lambda a, b: (a // b, a % b, tg.cdiv(a, b)))
    for a, b in itertools.product([7, -7, 0, 2**63 - 1, -(2**63)], [2, -2, 1, 2**63 - 1, -(2**63)]):
        assert divide(a, b) == (a // b, a % b, -(-a // b))
    assert divide(-(2**63), -1) == (-(2**63), 0, -(2**63))
    assert jit(lambda: (7 // -2, -7 // 2, 7 % -2, -7 % 2))() == (-4, -4, -1, 1)


def test_integers_have_64_bits(jit):
    assert jit(lambda n: (n + 1, n * 2, n + 1 > n))(2**63 - 1) == (-(2**63), -2, False)
    shift = jit(lambda n, count: (n << count, n >> count))
    assert [shift(-5, count) for count in (1, 64, 2**40)] == [(-10, -3), (0, -1), (0, -1)]


def test_min_and_max_treat_nan_as_python_does(jit):
    def extremes(a, b):
        return min(a, b), max(a, b)

    for pair in (math.nan, 1.0), (1.0, math.nan), (0.0, -0.0):
        assert repr(jit(extremes)(*pair)) == repr(extremes(*pair))


def test_math(jit):
    def functions(x):
        logarithms = math.log(x), math.log2(x), math.log10(x), math.log1p(x), math.log(x, 3)
        angles = math.sin(x), math.cos(x), math.tan(x), math.atan2(x, -1), math.degrees(x), math.tanh(x)
        tests = math.isnan(x), math.isinf(x), math.isfinite(x)
        return (*logarithms, *angles, *tests, math.sqrt(x), math.exp(-x), math.hypot(x, 2), math.pow(x, 1.5), x**-0.5)

    compiled = jit(functions)
    for x in 0.25, 1.0, 37.5:
        assert compiled(x) == pytest.approx(functions(x), rel=1e-14)


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda x: 1 // x, 0, ZeroDivisionError),
        (lambda x: 1 % x, 0, ZeroDivisionError),
        (lambda x: 1 / x, 0, ZeroDivisionError),
        (lambda x: 1.0 // x, 0.0, ZeroDivisionError),
        (lambda x: x**-1, 0.0, ZeroDivisionError),
        (lambda x: 1 // 0 if x == 0 else 1, 0, ZeroDivisionError),
        (lambda x: math.sqrt(x), -1.0, ValueError),
        (lambda x: math.log(x), 0.0, ValueError),
        (lambda x: int(x), math.nan, ValueError),
        (lambda x: len(range(0, 4, x)), 0, ValueError),
    ],
)
def test_what_python_refuses_is_refused_when_it_runs(jit, function, bad, error):
    compiled, good = jit(function), type(bad)(1)
    with pytest.raises(error):
        function(bad)
    with pytest.raises(error) as caught:
        compiled(bad)
    assert isinstance(caught.value, tg.Error)
    assert compiled(good) == function(good)


def test_print(jit, capfd):
    def report(x, n, scale):
        for i in range(n):
            print("step {}", i, f"{scale * i:6.2f} {{braces}} {n!r} é%s", (i, "a"), [i > 0], sep=" | ", end=";\n")
        print(x[1:] * 2, x.shape, None)
        print()

    x = np.arange(6, dtype=np.int32).reshape(3, 2)
    report(x, 2, 0.5)
    expected = capfd.readouterr().out
    jit(report)(x, 2, 0.5)
    assert capfd.readouterr().out == expected


def test_assert(jit, module_from):
    source = """
        def f(n):
            assert n != 1
            assert n != 2, f"n is {n} {{here}}"
            return n
    """
    compiled = jit(module_from(source).f)
    assert compiled(0) == 0
    with pytest.raises(tg.AssertError, match=r":3:5: assertion failed: n != 1"):
        compiled(1)
    with pytest.raises(AssertionError, match=r"n is 2 \{here\}"):
        compiled(2)


def test_branches_within_a_loop_may_rebind_a_tensor_of_a_shape_that_only_run_time_knows(jit):
    def repeated(x, n, m, steps):
        v, step = tg.concat([x[:n], x[:m]]), 0
        while step < steps:
            step += 1
            if step == 2:
                continue
            v = tg.reshape(v + step, v.shape)
            if step > 4:
                v = v[: int(x[0])]
        return v

    x, function = np.arange(1, 7, dtype=np.float32), jit(repeated)
    np.testing.assert_array_equal(function(x, 2, 3, 4), np.concatenate([x[:2], x[:3]]) + 8)
    with pytest.raises(tg.ShapeError, match=r"from \[5\] to \[1\]"):
        np.asarray(function(x, 2, 3, 5))
