"""Times every operator that moves data beside NumPy and PyTorch, and sorts by the ratio to the better of them."""

import argparse
import ast
import linecache
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

import tegula as tg
from benchmarks import contest, floors, formats, records, table
from benchmarks.__main__ import be_fair_to_peers, description
from benchmarks.catalogue_inputs import SETTINGS, Inputs
from benchmarks.catalogue_rows import BORROWED, ROWS, VARIED, Row
from benchmarks.contest import Contest, Goal, Outcome, Probe, attempt, check, timed

ROUNDS, MANY_ROUNDS = 3, 15
CLOSE = 1.2
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-3, torch.bfloat16: 1e-2}
SCOPE = {
    "tg": tg,
    "np": np,
    "torch": torch,
    "functional": torch.nn.functional,
    "GENERATOR": np.random.default_rng(0),
    "dequantised": formats.dequantised,
    "codes": lambda scales: scales.view(torch.uint8),
}


def function(text: str, names: list[str]) -> Callable:
    """A function of the named inputs. It returns its last line, unless it writes to `out`."""
    *lines, last = text.splitlines()
    body = textwrap.indent("\n".join([*lines, last if "out" in names else f"return {last}"]), "    ")
    parameters = ", ".join("out: tg.Mut[tg.Tensor]" if name == "out" else name for name in names)
    source, scope = f"def kernel({parameters}):\n{body}\n", dict(SCOPE)
    file = f"<row {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return scope["kernel"]


def outcome_of(run: Callable, arguments: dict[str, torch.Tensor], convert: Callable = lambda x: x) -> torch.Tensor:
    """What a function returns, or leaves in a copy of `out`."""
    own = {name: convert(x.clone() if name == "out" else x) for name, x in arguments.items()}
    result = run(*own.values())
    return torch.from_dlpack(np.array(x) if isinstance(x := own.get("out", result), np.ndarray | np.generic) else x)


def verify(who: str, result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> None:
    if not torch.equal(result.to(reference.dtype), reference):
        check(who, torch.atleast_1d(result), torch.atleast_1d(reference), tolerance)


def floor(read: int, written: int) -> Probe:
    """The time to move as many bytes. Where some are read and some written, they count as a copy of half as many."""
    if read * 8 < written:
        return floors.memory(written, 0, 1)
    return floors.memory((read + written) // 2, 1, 1) if written * 8 > read else floors.memory(read)


def prepared(row: Row, inputs: Inputs) -> tuple[list[Contest], Callable[[], Probe]]:
    """Contests whose results have been checked, and their floor. If small, each peer is met on its own arrays."""
    named = {node.id for node in ast.walk(ast.parse(row.tegula)) if isinstance(node, ast.Name)}
    arguments = {name: inputs.get(name) for name in inputs.makers if name in named}
    ours, theirs = tg.jit(function(row.tegula, list(arguments))), function(row.torch, list(arguments))
    result = outcome_of(ours, arguments)
    if row.is_random:
        reference = outcome_of(ours.on("interpret"), arguments)
    else:
        reference = outcome_of(theirs, arguments, lambda x: x.double() if x.dtype in TOLERANCES else x)
    tolerance = 2e-2 if "dequantised" in row.torch else TOLERANCES.get(result.dtype, 0)  # that peer works in bf16
    verify("Tegula", result, reference, tolerance)
    peers = {"torch": timed(theirs, *arguments.values())}
    contests = [Contest(timed(ours, *arguments.values()), peers, Goal(1))]
    if row.numpy and inputs.setting.dtype is not torch.bfloat16:
        numpy, arrays = function(row.numpy, list(arguments)), [x.numpy() for x in arguments.values()]
        if inputs.setting == SETTINGS["small"]:  # making a tensor costs more than all of NumPy's call
            contests.append(Contest(timed(ours, *arrays), {}, Goal(1)))
            if not row.is_random:  # the texts mean the same
                verify("NumPy", outcome_of(numpy, arguments, torch.Tensor.numpy), reference, tolerance)
        contests[-1].peers["NumPy"] = timed(numpy, *arrays)
    read = sum(x.untyped_storage().nbytes() for name, x in arguments.items() if name != "out")
    written = arguments["out"].untyped_storage().nbytes() if "out" in arguments else result.nbytes  # with its gaps
    return contests, partial(floor, read, written)


def measured(row: Row, inputs: Inputs) -> Outcome:
    """The worse outcome. Turns that wait for memory differ by a third, so a close large row runs again, for longer.

    A floor takes long to measure and evicts the inputs, so only a row that is still behind gets one, afterwards.
    """
    contests, bound = prepared(row, inputs)
    outcome = min((match.run(ROUNDS, median) for match in contests), key=ratio)
    if ratio(outcome) >= CLOSE or inputs.setting == SETTINGS["small"]:
        return outcome
    outcome = outcome.contest.run(MANY_ROUNDS, median)
    return replace(outcome, floor=bound()()) if ratio(outcome) < 1 else outcome


def borrowed(build: Callable[[tuple[int, int]], Contest], shape: tuple[int, int]) -> Outcome:
    match = build(shape)
    return Contest(match.tegula, match.peers, Goal(1), absent=match.absent).run(ROUNDS, median)


def ratio(outcome: Outcome) -> float:
    return min(outcome.peers.values(), default=np.inf) / outcome.tegula


def cases() -> Iterator[tuple[str, Callable[[], Outcome]]]:
    for title, setting in SETTINGS.items():
        inputs, is_full = Inputs(setting), title in ("small", "large")
        for row in ROWS if is_full else VARIED:
            yield f"`{row.name}`, {title}", partial(measured, row, inputs)
        for name, build in BORROWED.items() if is_full else ():
            yield f"`{name}`, {title}", partial(borrowed, build, setting.shape)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.catalogue", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the rows whose name holds any of these words or quoted phrases")
    parser.add_argument("--save", type=Path, metavar="FILE", help="keep the rows as JSON, for benchmarks.report")
    args = parser.parse_args()
    be_fair_to_peers()
    contest.PAUSE, contest.TURN = 0.012, 0.025  # there are hundreds of rows
    machine, rows = f"{description()}, median of {ROUNDS} or {MANY_ROUNDS}", list[records.Record]()
    for name, measure in cases():
        if not args.words or any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", name) for word in args.words):
            record = attempt(name, lambda name=name, measure=measure: measure().record(name))
            rows.append(replace(record, group="catalogue", machine=machine))
            rows.sort(key=lambda row: row.ratio if row.peers else 0)
            records.save(rows, args.save)
    if not rows:
        parser.error("no row has such a name. Try an operator's, or one of: " + ", ".join(SETTINGS))
    print(table.HEADER, *map(table.row, rows), sep="\n")
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
