"""How contenders are checked, timed and judged."""

import contextlib
import math
import os
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.records import MET, MISSED, OPEN, Record

Probe = Callable[[], float]
"""Takes one measurement, in seconds."""

CORES = sorted(os.sched_getaffinity(0))
PAUSE = 0.1  # seconds, at least
TURN = 0.15  # seconds of repeated calls in one measurement
HOPELESS = 4  # a peer this many times slower than the best gets no further turns
NEAR_FLOOR = 0.9
BUSY = 0.15  # cores. Peers whose threads spin lose far more than this share, which would flatter Tegula


class WrongResult(Exception):
    """A contender's result differs from the reference, so its time means nothing."""


@dataclass(frozen=True)
class Options:
    quick: bool
    awkward: bool


@dataclass(frozen=True)
class Goal:
    """A ratio to the fastest peer. Coming near the floor meets it too; with `and_floor`, both are needed."""

    ratio: float = 0
    and_floor: bool = False
    share: float = NEAR_FLOOR

    def is_met(self, ratio: float, share: float) -> bool:
        return (all if self.and_floor else any)([ratio >= self.ratio, share >= self.share])

    def __str__(self) -> str:
        parts = [f"{self.ratio:.3g}x"] * bool(self.ratio) + [f"{self.share:.0%} of floor"] * self.and_floor
        return " and ".join(parts)


@dataclass
class Contest:
    tegula: Probe
    peers: dict[str, Probe]
    goal: Goal | None
    floors: list[Probe] = field(default_factory=list)  # each is a bound, so the largest is the floor
    tokens: int = 0  # if given, times are shown as tokens per second
    absent: list[str] = field(default_factory=list)  # peers that are not installed
    broken: list[str] = field(default_factory=list)  # peers that could not run

    def run(self, rounds: int, summary: Callable[[list[float]], float] = min) -> "Outcome":
        """Takes turns, so that a noisy spell hits everyone alike. The `summary` of each one's times counts."""
        times: dict[Probe, list[float]] = {probe: [] for probe in [self.tegula, *self.peers.values(), *self.floors]}
        for turn in range(rounds):
            fastest = min((each for peer in self.peers.values() for each in times[peer]), default=math.inf)
            for probe, own in times.items():
                if turn < 2 or probe not in self.peers.values() or min(own) <= HOPELESS * fastest:
                    pause()
                    own.append(probe())
        peers = {name: summary(times[probe]) for name, probe in self.peers.items()}
        floor = max((summary(times[probe]) for probe in self.floors), default=0)
        return Outcome(self, summary(times[self.tegula]), peers, floor)


@dataclass
class Outcome:
    contest: Contest
    tegula: float
    peers: dict[str, float]
    floor: float

    def record(self, name: str) -> Record:
        contest, goal = self.contest, self.contest.goal
        notes = [f"{x} is not installed" for x in contest.absent] + [f"{x} did not run" for x in contest.broken]
        record = Record(name, self.tegula, self.peers, self.floor, contest.tokens, notes=notes)
        if goal:
            verdict = MET if goal.is_met(record.ratio, self.floor / self.tegula) else MISSED
            record.goal, record.goal_ratio = str(goal), goal.ratio
            record.verdict = verdict if self.peers and not notes else OPEN
        return record


Cases = Iterator[tuple[str, Callable[[], Contest]]]
"""Names, each with a function that makes the inputs, checks the results and returns the contest."""


def pause() -> None:
    """Lets one pool's threads stop spinning before the next contender starts. OpenBLAS's take a tenth of a second."""
    for _ in range(20):
        start = time.process_time()
        time.sleep(PAUSE)
        if time.process_time() - start < PAUSE / 2:
            return


def timed(function: Callable[..., object], *args: object, per: int = 1) -> Probe:
    """The best time of a call, divided by `per`. Short calls are timed in batches of about a millisecond."""

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            function(*args)
        return (time.perf_counter() - start) / count

    def probe() -> float:
        best = batch(1)
        deadline = time.perf_counter() + TURN
        while best < TURN and time.perf_counter() < deadline:
            best = min(best, batch(math.ceil(1e-3 / best)))
        return best / per

    return probe


def others_seconds() -> float:
    """A clock of the processor time that other programs have used on our cores."""
    rows = {name: ticks for name, *ticks in map(str.split, Path("/proc/stat").read_text().splitlines())}
    busy = sum(int(ticks) for core in CORES for ticks in rows[f"cpu{core}"][:3])  # user, nice and system
    return busy / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def undisturbed(name: str, contest: Contest, rounds: int) -> Record:
    """Runs a contest, and notes if other programs took the cores meanwhile."""
    start, others = time.perf_counter(), others_seconds()
    record = contest.run(rounds).record(name)
    load = (others_seconds() - others) / (time.perf_counter() - start)
    record.disturbance = load if load > BUSY else 0
    return record


def attempt(name: str, measure: Callable[[], Record]) -> Record:
    """Whatever goes wrong in one row, in Tegula or in a peer, the run goes on."""
    try:
        return measure()
    except Exception as error:
        traceback.print_exc(limit=-3)
        return Record(name, failure=type(error).__name__)


@contextlib.contextmanager
def without_mkldnn() -> Iterator[None]:
    """PyTorch's own kernels, which beat oneDNN's on a single row."""
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True


def check(who: str, result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> None:
    """Each element must be within `tolerance` of its own size plus the typical size of its row."""
    if result.shape != reference.shape:
        raise WrongResult(f"{who} gave the shape {list(result.shape)}, not {list(reference.shape)}")
    reference = reference.double()
    scale = reference.abs() + reference.square().mean(-1, keepdim=True).sqrt()
    if wrong := int((~((result.double() - reference).abs() <= tolerance * scale)).sum()):
        raise WrongResult(f"{who} gave {wrong} wrong elements of {result.numel()}")
