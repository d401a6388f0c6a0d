"""Runs the tests and the benchmarks that need a GPU, in under eight minutes, and prints a short table last."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PYTEST = "-m", "pytest", "--gpu", "--full", "--tb=short", "-rE", "-p", "no:cacheprovider"
PYTEST += ("--continue-on-collection-errors",)
PYTEST += "-o", "faulthandler_timeout=40", "-o", "faulthandler_exit_on_timeout=true"  # a kernel may never end
WORKERS = min(len(os.sched_getaffinity(0)), 16)
MOST_FAILURES = 12  # of a part, that are named in the end
BENCHMARKS = "-m", "benchmarks", "--gpu", "--rounds", "3"
OWN_TESTS = "tests/cuda/test_hardware.py", "tests/cuda/test_gpu_calls.py"


class Part(NamedTuple):
    """It has `seconds` of its own, and whatever the parts before it have left."""

    name: str
    seconds: float
    arguments: tuple[str, ...]


PARTS = [
    Part("calls and frameworks", 45, (*PYTEST, "-n", "3", *OWN_TESTS)),
    Part("kernels", 110, (*BENCHMARKS, "kernel ")),
    Part("the suite", 120, (*PYTEST, "-m", "gpu", "-n", str(WORKERS), *(f"--ignore={path}" for path in OWN_TESTS))),
    Part("compiling", 35, (*BENCHMARKS, "compile ")),
    Part("decoding", 155, (*BENCHMARKS, "decode ")),
]


def run(part: Part, deadline: float, log: Path) -> str:
    """How the part ended. At the deadline, it is killed with all that it has started."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    with log.open("wb") as file:
        options = {"cwd": ROOT, "stdout": file, "stderr": subprocess.STDOUT, "start_new_session": True}
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments], env=os.environ | {"PYTHONPATH": paths}, **options
        )
        try:
            return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main(parts: list[Part], folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    deadline, failures, rows, summary, passed = time.monotonic(), [], {}, [], True
    for part in parts:
        start, deadline, log = time.monotonic(), deadline + part.seconds, folder / f"{part.name.replace(' ', '-')}.log"
        print(f"{part.name}: {log}", flush=True)
        outcome = run(part, deadline, log)
        lines = log.read_text(errors="replace").strip().splitlines() or [""]
        rows |= dict.fromkeys(line for line in lines if line.startswith("|") and line.endswith("|"))
        named = dict.fromkeys(line[:160] for line in lines if line.startswith(("FAILED ", "ERROR ")))
        failures += list(named)[:MOST_FAILURES]
        last = "" if lines[-1] in rows else lines[-1][:100].replace("|", "/")
        summary.append(f"| {part.name} | {outcome} | {time.monotonic() - start:.0f} s | {last} |")
        passed &= outcome == "passed"
    print(
        "", *failures, "", *rows, "", "| Part | Outcome | Time | Last line |", "|---|---|--:|---|", *summary, sep="\n"
    )
    return int(not passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.hardware", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="for the logs (default: a new temporary one)")
    sys.exit(main(PARTS, parser.parse_args().folder or Path(tempfile.mkdtemp(prefix="tegula-hardware-"))))
