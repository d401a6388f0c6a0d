"""Runs random programs on each target, and compares them with the NumPy model.

`python tests/language/random_programs.py FIRST LAST` runs a range of seeds, each in a process of its own, and prints
the failures, shrunk.
"""

import argparse
import ast
import faulthandler
import linecache
import multiprocessing
import os
import platform
import random
import re
import tempfile
import traceback

import numpy as np
import numpy_model
from layouts import laid_out, only_its_elements_changed
from program_generator import Input, generate

import tegula as tg

TARGETS = {"interpret": {"target": "interpret"}, "cpu": {"target": "cpu"}}
if platform.machine() in ("x86_64", "AMD64"):
    TARGETS["avx2"] = {"target": "cpu", "arch": "avx2"}


def compiled(program, target):
    file, scope = f"<random program {hash(program.source)}>", {"tg": tg}
    linecache.cache[file] = len(program.source), None, program.source.splitlines(keepends=True), file
    exec(compile(program.source, file, "exec"), scope)
    options = dict(TARGETS[target])
    return tg.jit(scope["program"]).on(options.pop("target"), **options)


def _arguments(program):
    return [laid_out(x.values.astype(tg.DType(x.dtype).numpy), x.layout) for x in program.tensors]


def check(program, target):
    """Raises unless `target` gives what the model gives, and writes nowhere else."""
    arguments = _arguments(program)
    results = compiled(program, target)(*(array for array, _ in arguments), *program.scalars.values())
    results = [*results, *(array for (array, _), x in zip(arguments, program.tensors) if x.mutable)]
    names = program.results + [x.name for x in program.tensors if x.mutable]
    for name, got, expected in zip(names, results, program.expected(), strict=True):
        if isinstance(expected, numpy_model.Array):
            assert (got.shape, got.dtype) == (expected.shape, tg.DType(expected.dtype).numpy), f"{name}: wrong type"
            got, expected = got.astype(np.float64), expected.data
        wrong = np.argwhere(np.atleast_1d(got != expected))
        assert not len(wrong), (
            f"{name}: {len(wrong)} of {np.size(got)} wrong, from {wrong[0]} to {wrong[-1]}; the first is "
            f"{np.atleast_1d(got)[tuple(wrong[0])]}, not {np.atleast_1d(expected)[tuple(wrong[0])]}"
        )
    for x, (array, memory) in zip(program.tensors, arguments):
        assert x.mutable or np.array_equal(array, x.values), f"{x.name}: read-only, but changed"
        assert only_its_elements_changed(array, memory), f"{x.name}: a write outside its elements"


def spoiled(program, seed):
    """The program with one or two wrong arguments: a scalar, an index or a size."""
    rng, tensors, scalars = random.Random(seed), list(program.tensors), dict(program.scalars)
    for _ in range(rng.randint(1, 2)):
        if scalars and rng.random() < 0.5:
            name = rng.choice(list(scalars))
            huge = [] if re.search(rf"(range|while).*\b{name}\b", program.source) else [-(2**63), 2**62, 2**63 - 1]
            scalars[name] = rng.choice([-1, 0, 1, scalars[name] - 1, scalars[name] + 1, *huge])
        elif tensors:
            x = tensors[at := rng.randrange(len(tensors))]
            shape, axis = list(x.values.shape), rng.randrange(x.values.ndim)
            shape[axis] = rng.choice([0, 1, 1, shape[axis] // 2, shape[axis], shape[axis] + 1])
            tensors[at] = x._replace(values=np.resize(x.values, shape) + rng.choice([0, 0, 1, -1]))
    return program._replace(tensors=tensors, scalars=scalars)


def outcome(program, target):
    """The type of error that the program raises, if any. Either way it must write only to its arguments' elements."""
    arguments, error = _arguments(program), None
    try:
        compiled(program, target)(*(array for array, _ in arguments), *program.scalars.values())
    except tg.InternalError:
        raise
    except tg.Error as caught:
        error = type(caught)
    assert all(only_its_elements_changed(*argument) for argument in arguments)
    return error


def report(program):
    tensors = [f"{x.name}: {x.dtype}{list(x.values.shape)} {x.layout}" for x in program.tensors]
    return program.source + "# " + ", ".join(tensors + [f"{name} = {n}" for name, n in program.scalars.items()])


def failure(program, target):
    """The kind of failure and its description, or `None`. A child process runs the program, since it may crash."""

    def child():
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            check(program, target)
            sender.send(None)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            where = " > ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
            sender.send((f"{type(error).__name__} at {where}", str(error)[:600]))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else (f"exit code {process.exitcode}", "")


def _tidied(program):
    used = set(re.findall(r"\w+", "\n".join(program.lines)))
    return program._replace(
        tensors=[x for x in program.tensors if x.name in used],
        scalars={name: n for name, n in program.scalars.items() if name in used},
        results=[name for name in program.results if name in used],
    )


def _with_fewer_lines(program):
    depths = [len(line) - len(line.lstrip()) for line in program.lines]
    for start in sorted(reversed(range(len(depths))), key=depths.__getitem__):
        stop = next((k for k in range(start + 1, len(depths)) if depths[k] <= depths[start]), len(depths))
        yield program._replace(lines=program.lines[:start] + program.lines[stop:])
    for name in program.results:
        yield program._replace(results=[other for other in program.results if other != name])


def _with_an_argument_for_an_expression(program):
    name = f"y{max([int(x.name[1:]) for x in program.tensors], default=0) + 1}"
    for number, line in enumerate(program.lines):
        statement = [] if line.endswith(":") else ast.walk(ast.parse(line.strip()))
        for node in statement:
            if not isinstance(node, ast.Call | ast.BinOp | ast.Subscript) or node.col_offset == 0:
                continue
            indent, text = line[: -len(line.strip())], ast.get_source_segment(line.strip(), node)
            before, after = program.lines[:number], program.lines[number + 1 :]
            try:
                value = program._replace(lines=[*before, f"{indent}return [{text}]"], results=[]).expected()[0]
            except (numpy_model.Inexact, IndexError):
                continue
            if isinstance(value, numpy_model.Array) and not value.is_tile and value.dtype != "bool":
                yield program._replace(
                    lines=[*before, line.replace(text, name, 1), *after],
                    tensors=[*program.tensors, Input(name, value.data.copy(), value.dtype, "dense", False)],
                )


def _is_valid(program):
    try:
        program.expected()
    except Exception:
        return False
    return True


def shrunk(program, target, kind):
    """A smaller program that fails in the same way."""
    for smaller in _with_fewer_lines, _with_an_argument_for_an_expression:
        while True:
            candidates = filter(_is_valid, map(_tidied, smaller(program)))
            found = next((each for each in candidates if (failure(each, target) or [None])[0] == kind), None)
            if found is None:
                break
            program = found
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--brief", action="store_true", help="one line for each failure, and no shrinking")
    options = parser.parse_args()
    failed = []
    for seed in range(options.first, options.last + 1):
        program = generate(seed)
        for target in options.targets:
            if found := failure(program, target):
                failed.append(seed)
                if options.brief:
                    print(f"seed {seed}, {target}: {found[0]}: {found[1][:150]!r}", flush=True)
                else:
                    program = shrunk(program, target, found[0])
                    print(f"seed {seed}, {target}:", *failure(program, target) or found, report(program), "", sep="\n")
                break
    print(f"{len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TEGULA_CACHE_DIR"]:
        raise SystemExit(main())
