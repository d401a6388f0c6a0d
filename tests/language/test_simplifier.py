"""Simplifying, bounding and substituting never change a value, even where the arithmetic wraps."""

import operator
import random

import pytest

from tegula.ir import arrays, polynomial, scalar
from tegula.ir.assumptions import Assumptions
from tegula.ir.expr import Var, const, index_var, nodes
from tegula.types.dtypes import i8, i32, i64, u8, u64

EDGES = [0, 1, 2, 3, 4, 7, 8, 64, 2**31, 2**32, 2**48, 2**62, 2**63 - 1]
EDGES += [-n for n in EDGES] + [-(2**63)]
MEANINGS = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "min": min, "max": max},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"floordiv": operator.floordiv, "mod": operator.mod},
}
ORDERS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}


def wrapped(n, dtype=i64):
    return (n - dtype.low) % 2**dtype.bits + dtype.low


def direct(expr, values):
    """The value of each node from its operands' values, with no use of bounds."""
    known = dict(values)
    for node in nodes([expr]):
        args = [known[arg] for arg in node.args]
        if node.op == "poly":
            total = 0
            for factors, term in node.attr:
                for position in factors:
                    term *= args[position]
                total += term
            known[node] = wrapped(total)
        elif node.op == "select":
            known[node] = args[1] if args[0] else args[2]
        elif node.op != "var":
            meaning = (MEANINGS | ORDERS).get(node.op, lambda x=None, node=node: node.attr[0] if x is None else x)
            known[node] = wrapped(meaning(*args), node.dtype)
    return known[expr]


def random_expressions(rng):
    """Variables with values, and expressions on them, each with the value that Python computes."""
    values = {}
    for name in "abc":
        low, high = sorted(rng.choices(EDGES, k=2))
        values[Var(name, lo=low, hi=high)] = rng.choice([low, high, rng.randint(low, high), min(max(1, low), high)])
    pool = [*values.items(), *((const(n), n) for n in rng.choices(EDGES, k=2) + rng.choices(range(9), k=2))]
    for _ in range(25):
        (a, x), (b, y), (c, z), (d, w) = (rng.choice(rng.choice([pool, pool[-4:], pool[:3]])) for _ in range(4))
        op = rng.choice([*MEANINGS, "add", "sub", "mul", "min", "max", "floordiv", "select", "cast", "index"])
        if op == "select":
            order = rng.choice(list(ORDERS))
            pool.append((scalar.select(scalar.apply(order, a, b), c, d), z if ORDERS[order](x, y) else w))
        elif op == "cast":
            dtype = rng.choice([i8, u8, i32, u64])
            pool.append((scalar.cast(scalar.cast(a, dtype), i64), wrapped(wrapped(x, dtype))))
        elif op == "index" and x > 0:
            values[index := index_var("i", a)] = rng.choice([0, x - 1])
            pool.append((index, values[index]))
        elif op in MEANINGS and (y or op not in ("floordiv", "mod")):
            pool.append((scalar.apply(op, a, b), wrapped(MEANINGS[op](x, y))))
    return values, pool


@pytest.mark.parametrize("batch", range(4))
def test_values_bounds_and_proofs_hold(batch):
    proofs = 0
    for seed in range(150 * batch, 150 * (batch + 1)):
        rng = random.Random(seed)
        values, pool = random_expressions(rng)
        constants = {var: const(value) for var, value in values.items()}
        assumptions = Assumptions()
        for var in list(values)[:2]:
            assumptions.observe(var, values[var])
        for expr, value in pool:
            assert direct(expr, values) == value, (seed, expr)
            assert expr.lo <= value <= expr.hi, (seed, expr)
            assert arrays.substitute(expr, constants).value == value, (seed, expr)
            assert direct(assumptions.ceiling(expr), values) >= value, (seed, expr)
            for other, limit in rng.sample(pool, 6):
                if polynomial.proves_le(expr, other, gap := rng.choice([-1, 0, 1])):
                    assert value + gap <= limit, (seed, expr, other, gap)
                    proofs += 1
    assert proofs > 1000


def test_what_tiling_needs_is_proved():
    n = Var("n", lo=0, hi=2**48)
    i = index_var("i", n)
    assert (i < n).value is True
    assert (i * 64 + 64) - i * 64 is const(64)
    assert (i * 64 + 3) // 64 is i
    assert scalar.minimum(n, scalar.minimum(n, 8)) is scalar.minimum(n, 8)


def test_nothing_is_proved_where_a_sum_may_wrap():
    n = Var("n")
    assert (n < n + 1).value is None
    assert (n * 4) // 4 is not n
