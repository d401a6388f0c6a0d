"""Runs a range of seeds, and prints each failure. A GPU is the emulated one, unless `--gpu` is given."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import traceback
from pathlib import Path

from .drawing import generate
from .running import TARGETS, check, check_resized, check_spoiled, spoiled
from .shrinking import shrunk

_PATIENCE = 120  # seconds


class Worker:
    """Runs programs in a child process, since they may crash it. After a failure, a new one takes over."""

    def __init__(self, check):
        self.check, self.process = check, None

    def _serve(self, connection):
        while True:
            job = connection.recv()
            faulthandler.dump_traceback_later(_PATIENCE, exit=True)
            try:
                connection.send(self.check(*job))
            except Exception as error:
                frames = traceback.extract_tb((error.__cause__ or error).__traceback__)[-3:]
                where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
                connection.send((f"{type(error).__name__} at {where}", str(error)[:1500]))
            faulthandler.cancel_dump_traceback_later()

    def failure(self, program, target):
        """The kind of failure and its description, or `None`."""
        if self.process is None:
            self.connection, other = multiprocessing.Pipe()
            self.process = multiprocessing.get_context("fork").Process(target=self._serve, args=(other,), daemon=True)
            self.process.start()
            other.close()
        self.connection.send((program, target))
        try:
            found = self.connection.recv()
        except EOFError:
            self.process.join()
            found = f"exit code {self.process.exitcode}", ""
        if found and found[0].startswith(("exit code", "DeviceError")):
            self.process.kill()
            self.process = None
        return found


def emulated(check, assembles):
    sys.path.append(str(Path(__file__).parents[2] / "cuda"))
    import assembler
    import fake_driver

    loaded = fake_driver.install().loaded

    def run(program, target):
        loaded.clear()
        check(program, target)
        for ptx in loaded if assembles else ():
            assembler.check(ptx)

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=[name for name in TARGETS if name != "cuda"])
    parser.add_argument("--in-turn", action="store_true", help="give each seed to just one of the targets")
    parser.add_argument("--brief", action="store_true", help="one line for each failure, and no shrinking")
    calls = parser.add_mutually_exclusive_group()
    calls.add_argument("--spoil", action="store_true", help="make an argument wrong, and compare the errors")
    calls.add_argument("--resize", action="store_true", help="call each function again, with other sizes")
    parser.add_argument("--favour", nargs="+", default=(), help="makers, or their modules, to draw most of the time")
    gpus = parser.add_mutually_exclusive_group()
    gpus.add_argument("--gpu", action="store_true", help="run on this machine's GPU")
    gpus.add_argument("--ptxas", action="store_true", help="also assemble what the emulated GPU runs")
    options = parser.parse_args()
    chosen = check_spoiled if options.spoil else check_resized if options.resize else check
    worker, failed = Worker(chosen if options.gpu else emulated(chosen, options.ptxas)), []
    for seed in range(options.first, options.last + 1):
        program = generate(seed, options.favour)
        program = spoiled(program, seed) if options.spoil else program
        for target in [options.targets[seed % len(options.targets)]] if options.in_turn else options.targets:
            if found := worker.failure(program, target):
                failed.append(seed)
                print(f"seed {seed}, {target}: {found[0]}: {found[1][:200]!r}", flush=True)
                if not options.brief:
                    report(worker, program, target, found[0])
                break
        print(f"seed {seed}", end="\r", file=sys.stderr)
    print(f"{len(failed)} failed: {failed}")
    return bool(failed)


def report(worker, program, target, kind):
    """A smaller program counts only if it is valid, so the interpreter must run it."""

    def fails(smaller):
        is_alike = (worker.failure(smaller, target) or [None])[0] == kind
        return is_alike and (target == "interpret" or not worker.failure(smaller, "interpret"))

    program = shrunk(program, fails)
    print(*worker.failure(program, target) or (), program, "", sep="\n", flush=True)


with tempfile.TemporaryDirectory() as os.environ["TEGULA_CACHE_DIR"]:
    raise SystemExit(main())
