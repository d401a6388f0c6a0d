"""How the benchmarks check and judge. Nothing here is timed."""

import math
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import contest, model, operators, report, table
from benchmarks.contest import Contest, Goal, WrongResult, check


def replay(*times):
    return iter(times).__next__


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(contest, "PAUSE", 0)


def test_row_uses_best_times_fastest_peer_and_largest_floor():
    peers = {"slow": replay(5e-3, 4e-3, 6e-3), "fast": replay(9e-3, 4e-3, 3e-3), "hopeless": replay(1.0, 0.5)}
    floors = [replay(1e-4, 1e-4, 1e-4), replay(7e-4, 5e-4, 6e-4)]
    row = table.row(Contest(replay(2e-3, 1e-3, 3e-3), peers, Goal(2), floors).run(3).record("case"))
    assert row == "| case | 1000 µs | fast 3000 µs | 3.00x | 500 µs | 50% | 2x | met | slow 4000 µs; hopeless 500 ms |"


@pytest.mark.parametrize(
    ("goal", "peer", "floor", "verdict"),
    [
        (Goal(2), 1.9, 0.89, "**missed**"),
        (Goal(2), 1.9, 0.9, "met"),
        (Goal(1, and_floor=True), 5, 0.89, "**missed**"),
        (Goal(1, and_floor=True), 0.99, 0.95, "**missed**"),
        (Goal(1, and_floor=True), 1, 0.9, "met"),
        (Goal(and_floor=True), 5, 0.5, "**missed**"),
    ],
)
def test_verdict(goal, peer, floor, verdict):
    outcome = Contest(replay(1.0), {"peer": replay(peer)}, goal, [replay(floor)]).run(1)
    assert f"| {verdict} |" in table.row(outcome.record("case"))


def test_absent_peer_leaves_the_goal_open():
    outcome = Contest(replay(1.0), {"peer": replay(9.0)}, Goal(2), absent=["llama.cpp"]).run(1)
    assert table.row(outcome.record("case")).endswith("| not judged | llama.cpp is not installed |")


@pytest.mark.parametrize("wrong", [1.1, math.nan, math.inf])
def test_one_wrong_element_fails_the_check(wrong):
    result = torch.ones(100, 100)
    check("kernel", result, torch.ones(100, 100), 0.01)
    result[99, 99] = wrong
    with pytest.raises(WrongResult, match="1 wrong elements"):
        check("kernel", result, torch.ones(100, 100), 0.01)


def test_a_saved_run_outlives_a_failure_and_becomes_tables_and_plots(tmp_path, monkeypatch, capsys):
    def taking(peer):
        return lambda: Contest(lambda: 1.0, {"peer": lambda: peer}, Goal(2))

    def cases(options):
        yield from [("ahead", taking(8.0)), ("broken", lambda: 1 / 0), ("behind <$1$>", taking(0.5))]
        yield from [("odd", taking(3.0))] * options.awkward

    monkeypatch.setattr(operators, "cases", cases)
    monkeypatch.setattr(model, "cases", lambda options: [("ahead too", taking(5.0))])
    monkeypatch.setattr(command, "be_fair_to_peers", lambda: None)
    monkeypatch.setattr(contest, "BUSY", math.inf)
    first, second = str(tmp_path / "first.json"), str(tmp_path / "second.json")
    assert command.main(["--group", "operators", "--awkward", "--save", first]) == 1
    assert command.main(["--group", "operators", "--group", "model", "ahead", "--save", second]) == 0
    printed = {line for line in capsys.readouterr().out.splitlines() if line.startswith("|")}

    report.main([first, second, "--into", str(tmp_path), "--suffix=-b"])
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| operators | 3 | 2.00x | 0.50x | 8.00x | 1 of 2 | 1 |  |",
        "| operators, awkward sizes | 1 | 3.00x | 3.00x | 3.00x | 1 of 1 |  |  |",
        "| model | 1 | 5.00x | 5.00x | 5.00x | 1 of 1 |  |  |",
    ]
    assert printed <= set((tmp_path / "measurements-b.md").read_text(encoding="utf-8").splitlines())
    assert {"behind <$1$>", "0.50x"} <= set(ElementTree.parse(tmp_path / "speed-by-case-b.svg").getroot().itertext())
    assert "operators (2)" in ElementTree.parse(tmp_path / "speed-by-group-b.svg").getroot().itertext()
