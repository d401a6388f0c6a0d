"""Jobs of one to five processes, on one host and on two."""

import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import rank_checks as checks

import tegula as tg
import tegula.distributed as pld
from tegula.runtime import loader, system


def windows_are_freed():
    def mapped():
        return Path("/proc/self/maps").read_text().count("/dev/shm/")

    kept = pld.window(3, tg.i32)[1:]
    counts = []
    for _ in range(6):
        window = pld.window(1000)
        assert not window.any()
        window[...] = 1
        counts.append(mapped())
    assert counts[-1] == counts[1] > counts[0]
    pld.tensor.put(kept, (pld.rank() + 1) % pld.size(), pld.rank() + 1)
    pld.tensor.barrier()
    assert kept.tolist() == [checks.left() + 1] * 2


def some_reductions(start, step):
    """Between the jobs, every dtype meets both algorithms, and every operator every kind of dtype."""
    for number in range(start, len(checks.DTYPES), step):
        for turn, mode in enumerate(["mesh", "ring"]):
            checks.reduction(checks.DTYPES[number], list(checks.UFUNCS)[(number + 2 * turn) % 4], mode)


def of_one():
    checks.everything([0, 1, 7, 4099, 700_001], 40)
    checks.oneself_as_the_peer(checks.HOST)


def of_two():
    some_reductions(0, 2)
    checks.allreduce_of_any_length(checks.HOST, [4_000_037])  # which is stored past the caches
    checks.views_and_outputs()
    checks.numbers()
    checks.atomic_puts(checks.HOST, ["f32", "bf16", "bool"])
    checks.primitives_from_python()
    windows_are_freed()


def of_three():
    checks.everything([0, 1, 7, 4099, 700_001], 40)
    some_reductions(1, 2)
    checks.all_ranks_get_the_same_bits()


def of_four():
    checks.allreduce_of_any_length(checks.HOST, [3, 600_001])


def of_five():
    checks.allreduce_of_any_length(checks.HOST, [3])
    checks.other_collectives_of_any_length(checks.HOST, [7])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5])
def test_a_job(ranks, mpiexec, monkeypatch):
    """Every rank compiles all that it runs, so the jobs share the checks out."""

    def main():
        [of_one, of_two, of_three, of_four, of_five][ranks - 1]()
        return os.getpid(), (pld.rank(), pld.size(), loader.runtime().pool.size)

    monkeypatch.delenv("TEGULA_NUM_THREADS", raising=False)
    pids, places = zip(*pld.run(main, ranks))
    assert len({*pids, os.getpid()}) == ranks + 1
    assert list(places) == [(rank, ranks, max(system.usable_cores() // ranks, 1)) for rank in range(ranks)]


def test_without_a_job_there_is_one_rank(jit, target, request):
    if target == "cuda" and not request.config.option.gpu:
        pytest.importorskip("shared_gpus").install()

    @jit
    def own(x):
        return pld.tensor.allreduce(x) + pld.rank() + pld.tensor.allreduce(x[0] + pld.size())

    assert (pld.rank(), pld.size()) == (0, 1)
    assert own(np.arange(3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("target", ["interpret", "cpu"])
def test_windows_of_the_only_rank(target):
    x, inbox = np.ones((3, 4), np.float32), pld.window((4, 8))
    assert (checks.pass_right.on(target)(x, inbox, pld.window(2, tg.i32), 3) == 6).all()
    view = inbox[1:]
    del inbox
    gc.collect()
    pld.tensor.put(view, 0, 5.0)
    assert (view == 5).all()


def test_torch_tensors_and_pairs_of_floats():
    torch = pytest.importorskip("torch")
    window = torch.from_numpy(pld.window((2, 3), torch.float32))
    pld.tensor.put(window[1], 0, pld.tensor.allreduce(torch.arange(3.0)))
    assert window.tolist() == [[0, 0, 0], [0, 1, 2]]
    pairs, inbox = torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), pld.window(4, tg.f4e2m1x2)
    pld.tensor.put(inbox, 0, gathered := pld.tensor.allgather(pairs))
    assert gathered.dtype == pairs.dtype and inbox.view(np.uint8).tolist() == [0, 1, 2, 3]
    with pytest.raises(tg.DTypeError, match="pair"):
        pld.tensor.allreduce(pairs)


def test_a_window_seen_as_another_type():
    @tg.jit
    def through_bits(window: tg.Mut[tg.Tensor], out: tg.Mut[tg.Tensor]):
        pld.tensor.put(tg.reinterpret_view(window, tg.f32)[1:], 0, 1.0)
        pld.tensor.get(out, 0, tg.reinterpret_view(window, tg.f32))

    through_bits(window := pld.window(3, tg.u32), out := np.ones(3))
    assert window.tolist() == [0, 0x3F800000, 0x3F800000] and out.tolist() == [0, 1, 1]


SCRIPT = """
from __future__ import annotations

import sys
from dataclasses import dataclass

import numpy as np
import tegula as tg
import tegula.distributed as pld

Vector = tg.Tensor[tg.f32, ("N",)]
EveryOther = tg.GlobalTensor[tg.make_tensor_trait(tg.f32, "GM", tg.Layout(2, 2))]

@dataclass
class Operands:
    x: Vector

@dataclass
class Answer:
    rank: int
    total: list

def scaled(x: EveryOther, factor):
    return x * factor

@tg.jit
def kernel(operands: Operands, factor: tg.Const[int]):
    return pld.tensor.allreduce(scaled(operands.x, factor))

def main(factor):
    print(f"hello from {pld.rank()}\\n", end="")
    return Answer(pld.rank(), kernel(Operands(np.float32([1, 9, pld.rank()])), factor).tolist())

for factor in [2, 3][:RUNS]:
    answers = pld.run(main, ranks=2, args=[factor])
    assert all(type(answer) is Answer for answer in answers)
    sys.stdout.write(f"{answers}\\n")
"""


def output_of(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return sorted(done.stdout.splitlines())


def test_a_script_needs_no_guard_and_a_cell_no_file(mpiexec, tmp_path):
    cell = f"""
        import linecache
        text = {SCRIPT.replace("RUNS", "1")!r}
        linecache.cache["<cell 1>"] = len(text), None, text.splitlines(True), "<cell 1>"
        exec(compile(text, "<cell 1>", "exec"))
    """
    answers = "[Answer(rank=0, total=[4.0, 2.0]), Answer(rank=1, total=[4.0, 2.0])]"
    assert output_of([sys.executable, "-c", textwrap.dedent(cell)]) == [answers, "hello from 0", "hello from 1"]


def test_under_mpiexec_it_uses_the_ranks_that_it_was_given(mpiexec, tmp_path):
    (script := tmp_path / "é script.py").write_text(SCRIPT.replace("RUNS", "2"))
    lines = output_of([mpiexec, "-n", "3", sys.executable, script])
    for factor in 2, 3:
        answers = ", ".join(f"Answer(rank={rank}, total=[{3.0 * factor}, {3.0 * factor}])" for rank in range(3))
        assert lines.count(f"[{answers}]") == 3


ON_TWO_HOSTS = """
import os
import rank_checks as checks
import tegula.distributed as pld

def main():
    checks.allreduce_of_any_length(checks.HOST, [5, 300_001])
    checks.other_collectives_of_any_length(checks.HOST, [7])
    checks.put_notify_and_wait(checks.HOST, turns=3)
    checks.atomic_puts(checks.HOST, ["f32", "bf16"])
    checks.tiles_and_gets(checks.HOST)
    checks.deferred_waits(checks.HOST)
    return os.readlink("/proc/self/ns/net"), os.stat("/dev/shm").st_dev

first, second, third = pld.run(main)
assert first == third and first[0] != second[0] and first[1] != second[1]
os.write(1, b"done\\n")
"""


def test_across_two_network_namespaces(two_hosts):
    """Ranks 0 and 2 share a host, and rank 1 has the other."""
    assert output_of([*two_hosts, "-n", "3", sys.executable, "-c", ON_TWO_HOSTS]) == ["done"] * 3


def on_fake_gpus():
    import assembler
    import shared_gpus

    shared_gpus.be_patient()
    ledger = assembler.Ledger(pytest.MonkeyPatch())
    driver, gpu = shared_gpus.install(), checks.Place(pld.rank())
    checks.collectives_in_a_kernel(gpu)
    checks.allreduce_of_any_length(gpu, [3, 9000])
    checks.other_collectives_of_any_length(gpu, [3])
    checks.put_notify_and_wait(gpu, turns=3)
    checks.atomic_puts(gpu, ["bf16"])
    checks.tiles_and_gets(gpu)
    checks.deferred_waits(gpu)
    checks.oneself_as_the_peer(gpu)
    with pytest.raises(tg.DeviceError, match="windows are on GPU"):
        pld.window(1, device=1 - pld.rank())
    with pytest.raises(tg.ArgumentError, match="not in a window"):
        pld.tensor.put(gpu(np.zeros(3)), 0, 1.0)
        tg.synchronize()
    gc.collect()
    last = gpu.window(1)
    ledger.settle(pld.rank(), pld.size())
    return len(driver.ipc.own), len(driver.ipc.opened), last.device


def test_windows_on_gpus_through_the_fake_driver(mpiexec):
    """In the end each rank has the collectives' window and one more, and maps the same two of its peer."""
    pytest.importorskip("cuda.bindings")
    assert pld.run(on_fake_gpus, 2) == [(2, 2, 0), (2, 2, 1)]
