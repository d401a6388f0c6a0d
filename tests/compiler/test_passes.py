"""Each pass keeps a program's meaning, and changes its structure where it should and nowhere else."""

import inspect
import itertools

import numpy as np
import pytest
from fuzzing.drawing import generate
from fuzzing.running import function_of
from kernel_tools import assert_same, each_array, function, kernel, whole_numbers

import tegula as tg
from tegula import demo
from tegula.frontend.program import Program
from tegula.frontend.trace import trace
from tegula.ir import loops
from tegula.ir.accesses import contains
from tegula.ir.stmt import Let, Loop, Store, Task, Wave, walk
from tegula.ir.verify import verify
from tegula.passes.pipeline import optimise, passes
from tegula.runtime import calls, tensors
from tegula.schedule.lower import to_loops
from tegula.targets.cpu.machines import cpu_machine
from tegula.targets.interpret.execute import execute

MACHINE = cpu_machine("avx2")


def traced(source, arguments):
    """The program, its trace for a call, and the arguments by name."""
    program = Program(inspect.unwrap(source), {})
    bound = program.signature.bind(*arguments)
    bound.apply_defaults()
    return program, trace(program, bound.arguments, tensors.describe), bound.arguments


def after_each_pass(source, arguments, machine=MACHINE):
    """What the interpreter yields, and leaves in the arguments, before any pass and after each."""
    program, call, values = traced(source, arguments)
    filled = calls.Filled(program, calls.arguments_of(call, values))
    words = [filled.words[slot] for slot in sorted(filled.words)]
    arrays = [filled.arrays[tensor] for tensor in sorted(filled.arrays, key=lambda tensor: tensor.slot)]
    current, outcomes = call.function, []
    for step in [lambda same: same, *passes(machine)]:
        verify(current := step(current))
        copies = each_array(np.copy, arrays)
        outcomes.append((execute(current, words, copies), copies))
    return outcomes


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(200, 400, 10))
def test_random_programs_after_each_pass(seed):
    program = next(each for each in map(generate, itertools.count(seed)) if each.expected().is_exact)
    arguments = [*(x.values for x in program.tensors), *program.scalars.values()]
    first, *later = after_each_pass(function_of(program), arguments)
    expected = [x.value for x in list(program.expected().values.values())[len(program.results) :]]
    assert_same([array for array, x in zip(first[1], program.tensors) if x.mutable], expected)
    for outcome in later:
        assert_same(outcome, first)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def test_softmax_after_each_pass():
    x = whole_numbers(70, 300)
    for (result,), _ in after_each_pass(demo.softmax, [x]):
        np.testing.assert_allclose(result, softmax(x), rtol=1e-5)


def test_matmul_after_each_pass():
    a, b = whole_numbers(140, 70), whole_numbers(70, 270)
    arguments = [x.astype(tg.bf16.numpy) for x in (a, b, np.zeros((140, 270)))]
    for _, (_, _, out) in after_each_pass(demo.matmul, arguments):
        assert_same(out, a @ b)


def test_attention_after_each_pass():
    q, k, v = (whole_numbers(1, 2, 150, 16, seed=seed) for seed in range(3))
    expected = softmax(np.where(np.tri(150, dtype=bool), q @ k.swapaxes(2, 3) / 4, -np.inf)) @ v
    for (result,), _ in after_each_pass(demo.attention, [q, k, v]):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def optimised(source, *arguments):
    return optimise(traced(source, arguments)[1].function, MACHINE)


def every(kind, body):
    return [stmt for stmt in walk(body) if isinstance(stmt, kind)]


def waves(result):
    """The number of tasks in each wave."""
    return [len(wave.tasks.body) for wave in every(Wave, result.body.body)]


X = whole_numbers(64, 64)


def test_softmax_is_one_task():
    assert waves(optimised(demo.softmax, X)) == [1]


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("return tg.relu(x @ x + x[0])", 1),
        ("t = tg.exp(x)\nreturn t * t + t", 1),
        ("t = tg.exp(x)\nreturn t + t.T", 2),
        ("return (x @ x) @ x", 2),
    ],
)
def test_fusion_computes_nothing_twice(body, count):
    assert len(every(Task, optimised(function("x", body), X).body.body)) == count


@pytest.mark.parametrize(
    ("step", "extra", "raised"),
    [(16, "pass", True), (16, "tg.store(acc, [0, 0], out)", False), (8, "pass", False), (16, "acc = acc * 2", False)],
)
def test_a_loop_of_products_is_raised(step, extra, raised):
    body = f"""
        with tg.at():
            acc = tg.full([32, 32], 0.0, tg.f32)
            for k in range(0, x.shape[1], {step}):
                acc = tg.matmul_acc(acc, tg.load(x, [0, k], [32, 16]), tg.load(x, [k, 0], [16, 32]))
                {extra}
            tg.store(acc, [0, 0], out)
    """
    result = optimised(function("x, out: Mut", body), X, X.copy())
    looped = [stmt for loop in every(Loop, result.body.body) for stmt in every(Let | Store, loop.body.body)]
    assert any(stmt.value is not None and contains(stmt.value, "dot") for stmt in looped) != raised


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a[...] = x + 1\nb[1:] = x[1:] * 2", [2]),
        ("a[...] = x + 1\nb[...] = a.T * 2", [1, 1]),
        ("b[...] = a[::-1] * 2\na.reshape(-1)[5:] = 1.0", [1, 1]),
        ("a[:40] = 1.0\na.T[30:] = 2.0", [1, 1]),
        ("a[...] = x + 1\na[0] = 1.0\nb[...] = x * 2", [2, 1]),
        ("with tg.at() as t:\n    a[:1] = 1.0\nwith tg.at():\n    b[:1] = 1.0", [2]),
        ("with tg.at() as t:\n    a[:1] = 1.0\nwith tg.at(deps=[t]):\n    b[:1] = 1.0", [1, 1]),
    ],
)
def test_tasks_share_a_wave_unless_they_conflict(body, expected):
    assert waves(optimised(function("x, a: Mut, b: Mut", body), X, X.copy(), X.copy())) == expected


@pytest.mark.parametrize(("second", "expected"), [("a * 2", [1]), ("a[::-1] * 2", [1, 1])])
def test_a_store_joins_the_task_before_it_if_each_block_keeps_to_itself(second, expected):
    body = f"a[...] = x + 1\nb[...] = {second}"
    assert waves(optimised(function("x, a: Mut, b: Mut", body), X, X.copy(), X.copy())) == expected


def host_slots(body):
    lowered = to_loops(optimised(function("x", body), X), MACHINE)
    return {stmt.slot for stmt in lowered.body.body if isinstance(stmt, loops.Reserve)} - {None}


def test_dead_buffers_give_their_memory_to_later_ones():
    assert len(host_slots("t = x\n" + "t = t @ x\n" * 8 + "return t")) == 2


def test_live_buffers_keep_their_memory():
    assert len(host_slots("p = x @ x\nq = p @ x\nr = q @ x\nreturn r @ x + q + p")) == 3


def test_thirty_layers_stay_one_loop():
    network = function("x, layers", "for w in layers:\n    x = tg.relu(x @ w)\nreturn x")
    few, many = (optimised(network, X, [X.copy() for _ in range(count)]) for count in (3, 30))
    assert [loop.count.value for loop in many.body.body if isinstance(loop, Loop)] == [30]
    assert waves(many) == waves(few)


@pytest.mark.parametrize(
    ("results", "count"),
    [("[tg.exp(t) for t in (x, y)]", 1), ("tg.exp(x), tg.exp(y)", 1), ("tg.exp(x), tg.sin(y)", 2)],
    ids=["one place", "two places", "unequal"],
)
def test_equal_tasks_are_compiled_once(results, count):
    code = kernel("x, y", f"return {results}").compile(X, X.copy()).text("llvm")
    assert code.count("define internal") == count
