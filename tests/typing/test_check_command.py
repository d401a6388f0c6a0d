"""`tegula check`."""

import re
import runpy
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tegula.cli import app

ROOT = Path(__file__).parents[2]
HEADER = """\
import tegula as tg
A, B = tg.Tensor[tg.f32, ("M", "K")], tg.Tensor[tg.f32, ("K", "N")]
"""


def check(*paths):
    """The exit code, and the file, line, column and kind of each error."""
    result = CliRunner().invoke(app, ["check", *map(str, paths)], catch_exceptions=False)
    found = re.findall(r"^(\S.*?):(\d+):(\d+): (\w+): ", result.stdout, re.MULTILINE)
    return result.exit_code, [(Path(file).name, int(line), int(column), kind) for file, line, column, kind in found]


@pytest.fixture
def marked(tmp_path):
    """Checks a program, and requires the errors that its comments name, and no others."""

    def run(source, header=HEADER):
        (path := tmp_path / "kernels.py").write_text(text := header + textwrap.dedent(source))
        lines = enumerate(text.split("\n"), 1)
        expected = [(number, found[1]) for number, line in lines if (found := re.search(r"# (\w+Error)", line))]
        code, errors = check(path)
        assert (code, [(line, kind) for _, line, _, kind in errors]) == (bool(expected), expected)

    return run


def test_every_error_that_does_not_follow_from_another(marked):
    marked("""
        def plain(a: A, b: B, h: tg.Tensor[tg.bf16, ("M", "K")], out: tg.Mut[A]) -> A:
            c = a + b  # ShapeError
            d = c @ c
            e = a + b  # ShapeError
            out += h @ b  # DTypeError
            out[...] = b  # ShapeError
            parts = []
            parts.append(b @ a)  # ShapeError
            joined = tg.concat(parts)
            for i in tg.spmd(3):
                tile = tg.load(a, [i, 0], [4])
                tg.store(tile, [i, 0], b)  # BorrowError
                tg.load(a, [i], [4])  # ShapeError
            if d[0, 0] > 0:
                return e
            return a @ b  # ShapeError

        @tg.jit
        def decorated(a: A, v: tg.Tensor[tg.f32, (4,)]):
            print(v[4])  # BoundsError
            a[0] = 1  # BorrowError
            tg.exp(a, 1, 2, 3)  # ArgumentError
            return misspelt  # CompileError

        def caller(a: A, b: B) -> A:
            return decorated(a, b[0])  # ShapeError
    """)


def test_checks_that_may_well_pass_are_not_reported(marked):
    marked("""
        @tg.jit
        def sizes(a: A, b: B, n: int, v: tg.Tensor[tg.f32, (4,)]):
            a.reshape(-1, 7), a[0, :4] + v, a[:n] + b.T, a[1000], a[:, ::2] + a[:, 1::2]
            tg.load(a, [0, 0], [8, 8]) + tg.load(b, [0, 0], [8, 8])
            a.reshape(b.shape[0], -1) @ a

        @tg.jit
        def guarded(a: A, b: B):
            if a.shape[0] == b.shape[1]:
                return b @ a + 1
            return a.T @ a

        @tg.jit
        def asserted(a: A, b: B, v: tg.Tensor[tg.f32, (96,)]):
            M, K = a.shape
            assert K == 96 and b.shape[1] == 2 * M
            return tg.load(a, [0, 0], [8, K]) + v, tg.concat([a, a], 0) + b.T

        @tg.jit
        def by_capacity(a: A, v: tg.Tensor[tg.f32, (128,)], axis: tg.Const[int]):
            tile = tg.load(a, [0, 0], [8, a.shape[1]], pad=0)
            return tile.reshape(-1, 64), tg.sum(a, axis)
    """)


def test_tiles_that_disagree_at_the_edge(marked):
    marked("""
        def product(a: A, b: B, swapped: tg.Tensor[tg.f32, ("N", "K")], table: tg.Tensor[tg.f32, ("L", "K")]):
            M, K = a.shape
            for i, j in tg.spmd(tg.cdiv(M, 8), tg.cdiv(b.shape[1], 8)):
                for k in range(0, K, 16):
                    left = tg.load(a, [i * 8, k], [8, 16])
                    left @ tg.load(b, [k, j * 8], [16, 8])
                    left @ tg.load(swapped, [k, j * 8], [16, 8])  # ShapeError
                    left * tg.load(table, [i * 8, k], [8, 16])  # ShapeError
                    left * tg.load(table[:M], [i * 8, k], [8, 16])
            for i in tg.spmd(M // 8):
                tg.load(a, [i * 8, 0], [8, 16]) * tg.load(table, [i * 8, 0], [8, 16])
            for i in tg.spmd(tg.cdiv(M, 8)):
                if i * 8 + 8 <= M:
                    tg.load(a, [i * 8, 0], [8, 16]) * tg.load(table, [i * 8, 0], [8, 16])
    """)


def test_a_name_is_never_taken_for_a_constant(marked):
    marked("""
        def f(a: A, v: tg.Tensor[tg.f32, (128,)], w: tg.Tensor[tg.f32, (256,)]):
            a.T + v  # ShapeError
            a + w  # ShapeError
    """)


def test_what_annotations_leave_open(marked):
    marked("""
        from dataclasses import dataclass
        from typing import Annotated
        import numpy as np

        @tg.jit
        def bare(x: tg.Tensor, rows: tg.Tensor, bias: tg.Tensor, unknown, BM: tg.Const[int]):
            M, K = x.shape
            (N,) = bias.shape
            tg.exp(x[rows]) + bias + unknown
            for i in tg.spmd(tg.cdiv(M, BM)):
                x[i] = 0  # BorrowError

        def shapes(x: Annotated[tg.Tensor, tg.Shape("M", "K")], w: tg.Tensor[tg.bf16, ("K", "N")]):
            x @ w
            x + x.T  # ShapeError

        def dtypes(x: tg.Tensor[tg.bf16], y: tg.Tensor[tg.f16]):
            x + y  # DTypeError

        def host(x: A):
            return np.asarray(x).tolist()

        def on_tiles(tile: tg.Tensor[tg.f32, ("M", "K")]):
            return tg.fillpad(tile, 0)

        @tg.jit
        def in_blocks(a: A):
            on_tiles(tg.load(a, [tg.get_block_idx(), 0], [4, 4]))

        def starts(a: A):
            tg.spmd_submit(in_blocks, 2, a)

        @dataclass
        class Layer:
            weight: B
            name: str

            def apply(self, x: A) -> A:
                return x @ self.weight  # ShapeError

        def layers(stack: list[Layer]):
            for layer in stack:
                layer.weight[0] = 0  # BorrowError
    """)


def test_errors_within_what_only_python_can_run(marked):
    marked("""
        import logging

        async def product(a: A, b: B):
            return a @ b

        async def served(a: A, b: B, queue, **options):
            c = await product(a, b)
            c @ b  # ShapeError
            await product(b, b)  # ShapeError
            await queue.put(b @ b)  # ShapeError
            async with queue.lock as a:
                a @ a
                b[0] = 0  # BorrowError
            async for b in queue:
                yield_to = b @ b
            if options.get("turned"):
                c = c.T
                c @ c.T
            else:
                c @ c  # ShapeError
            c @ c

        def guarded(a: A, b: B, f):
            try:
                logging.info("%s", {"product": a @ a})  # ShapeError
            except ValueError:
                a[0] = 1  # BorrowError
            finally:
                f(*[b + a])  # ShapeError
            f(a.ndim == 3 and a[0, 0, 0], [a @ a for a in f], f and a[0, 0, 0])
            yield a + b  # ShapeError

        @tg.jit
        def blocks(a: A, out: tg.Mut[B], count):
            for i in tg.spmd(count):
                tg.store(tg.load(a, [0, 0], [4, 4]), [i, 0], out)
                a[0] = 0  # BorrowError
    """)


def test_blocks_with_pipes(marked):
    marked("""
        def lanes(out):
            for lane in tg.split_aiv():
                tg.store(tg.tpop_from_aic(), [lane * 8, 0], out)
                tg.tfree_to_aic()

        @tg.jit
        def pops_first(a: A, b: B, out: tg.Mut[A]):
            with tg.at():
                lanes(out)
                tg.tpush_to_aiv(tg.load(a, [0, 0], [16, 16]) @ tg.load(b, [0, 0], [16, 16]), split=0)

        @tg.jit
        def pops_wrongly(a: A, b: B):
            with tg.at():
                tg.tpush_to_aiv(tg.load(a, [0, 0], [16, 16]) @ tg.load(b, [0, 0], [16, 16]), split=0)
                for lane in tg.split_aiv():
                    tg.store(tg.tpop_from_aic(1, 2, 3, 4, 5, 6, 7), [lane * 8, 0], a)  # ArgumentError
                    tg.tfree_to_aic()
    """)


def test_only_what_the_definitions_need_is_run(marked, tmp_path):
    marked(f"""
        from pathlib import Path
        WIDTHS = {{}}
        WIDTHS["v"] = 4
        for name in "uw":
            WIDTHS[name] = 5

        def f(v: tg.Tensor[tg.f32, (WIDTHS["v"],)]):
            return v + tg.arange(WIDTHS["u"])  # ShapeError

        v = Path({str(tmp_path / "ran")!r}).touch()
        print(f(v))
        if __name__ == "__main__":
            def main(): ...
            raise SystemExit(1)
    """)
    assert not (tmp_path / "ran").exists()


def test_a_failed_import_or_annotation_hides_only_what_needs_it(marked):
    marked(
        """
        import absent  # ModuleNotFoundError
        Bad = tg.Tensor[tg.f32, 3]  # ShapeError
        SIZE = absent.SIZE

        @tg.jit
        def uses_bad(x: Bad): ...

        def bad(x: tg.Tensor["f33"]): ...  # DTypeError

        @tg.jit
        def f(a: A):
            absent.function(a) + SIZE
            a[0] = 1  # BorrowError
        """,
        "from __future__ import annotations\n" + HEADER,
    )


WRONG = HEADER + 'def f(a: A):\n    été = "é"; a[0] = 1\n'


@pytest.mark.parametrize(
    "data",
    [
        WRONG.encode(),
        WRONG.replace("\n", "\r\n").encode("utf-8-sig"),
        ("# coding: latin-1\n" + WRONG).encode("latin-1"),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    (path := tmp_path / "mes données" / "noyau à tester.py").parent.mkdir()
    path.write_bytes(data)
    assert check(path) == (1, [(path.name, data.count(b"\n"), 16, "BorrowError")])


@pytest.mark.parametrize(
    "data, line, kind",
    [
        (b"x = 1\ndef f(:\n", 2, "SyntaxError"),
        (b"x = 1\nreturn\n", 2, "SyntaxError"),
        (b"x = '\xff'\n", 1, "SyntaxError"),
        (b"\0", 1, "(Syntax|Value)Error"),
        (b"import sys\nA = sys.exit()\ndef f(x: A): ...\n", 2, "SystemExit"),
        (None, 1, "FileNotFoundError"),
    ],
)
def test_a_file_that_does_not_load(tmp_path, data, line, kind):
    path, other = tmp_path / "first.py", tmp_path / "second.py"
    other.write_bytes(WRONG.encode())
    if data is not None:
        path.write_bytes(data)
    code, (error, later) = check(path, other)
    assert (code, error[:2], later[0]) == (1, (path.name, line), other.name) and re.fullmatch(kind, error[3])


def test_packages_and_neighbours(tmp_path):
    for folder, size in ("one", 3), ("two", 4):
        (package := tmp_path / folder / "model").mkdir(parents=True)
        (package / "__init__.py").write_text("from .sizes import SIZE\n")
        (package / "sizes.py").write_text(f"SIZE = {size}\n")
        kernel = "from . import SIZE\ndef f(x: tg.Tensor[tg.f32, (3,)]): return x + tg.arange(SIZE)\n"
        (package / f"{folder}.py").write_text(HEADER + kernel)
    search = list(sys.path)
    assert check(tmp_path) == (1, [("two.py", 4, 43, "ShapeError")])
    assert sys.path == search and "model" not in sys.modules


def test_a_module_that_its_package_imports(tmp_path):
    (package := tmp_path / "layers").mkdir()
    (package / "__init__.py").write_text("from layers.dense import WIDTH")
    (package / "common.py").write_text(HEADER)
    (package / "dense.py").write_text("from layers.common import A\nWIDTH = 4\ndef f(a: A): a @ a\n")
    assert check(package) == (1, [("dense.py", 3, 14, "ShapeError")])


def test_the_examples_are_clean():
    sample = Path(__file__).parent / "samples" / "typed_kernels.py"
    assert check(
        ROOT / "examples", ROOT / "src/tegula/demo.py", *(ROOT / "benchmarks").glob("*kernels.py"), sample
    ) == (0, [])


def test_the_number_of_ranks_is_open(marked):
    marked("""
        import tegula.distributed as pld
        Part = tg.Tensor[tg.f32, (6,)]

        def of_some_job(x: Part, window: tg.Mut[Part]) -> tg.Tensor[tg.f32, (72,)]:
            pld.tensor.put(window, 11, pld.tensor.broadcast(x, root=2))
            window[...] = pld.tensor.all_to_all(x)
            return pld.tensor.allgather(x)

        def of_no_job(a: A, b: B, x: Part, window: Part):
            pld.tensor.put(window, 1, x)  # BorrowError
            pld.system.wait(x, [0])  # DTypeError
            return pld.tensor.allreduce(a) + b  # ShapeError
    """)


def test_as_a_module(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "wrong.py").write_text(f"{HEADER}def f(a: A):\n    a[...] = 0\n")
    monkeypatch.setattr(sys, "argv", ["tegula", "check", str(path)])
    with pytest.raises(SystemExit) as end:
        runpy.run_module("tegula", run_name="__main__")
    assert end.value.code == 1 and "wrong.py:4:5: BorrowError" in capsys.readouterr().out


def test_text_within_an_annotation(marked):
    marked("""
        def f(parts: list["A"], out: tg.Mut["B"]):
            out[...] = parts[0]  # ShapeError
    """)
