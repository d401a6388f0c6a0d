"""The CUDA back end writes PTX that NVIDIA's assembler accepts, and refuses clearly what it cannot do."""

import importlib.metadata
import re
import subprocess
import sys

import numpy as np
import pytest
from program_generator import generate
from random_programs import compiled

import tegula as tg
from tegula import demo
from tegula.targets.cuda.machines import ARCHS

ROWS = tg.Tensor[tg.f32, ("M", "N")]


@pytest.fixture
def assemble(tmp_path):
    """Assembles a function's PTX, and returns the assembler's report."""
    if sys.platform != "linux":
        pytest.skip("the test extra has ptxas on Linux only")
    (ptxas,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")

    def run(function, *args, arch="sm_90"):
        ptx = function.compile(*args, target="cuda", arch=arch).text("asm")
        assert f".target {arch}\n" in ptx
        assert not re.search(r"\.extern|\btrap\b", ptx)
        (source := tmp_path / "kernels.ptx").write_text(ptx)
        command = [ptxas, "--verbose", "--warning-as-error", f"-arch={arch}", source, "-o", tmp_path / "kernels.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


@tg.jit
def product(a, b):
    return a @ b


def matrices(dtype, *shapes):
    return [tg.Tensor[dtype, tuple(shape)] for shape in shapes]


KERNELS = {
    "softmax": (demo.softmax, ROWS),
    "tile matmul": (demo.matmul, *matrices(tg.bf16, "MK", "KN", "MN")),
    "tensor matmul": (product, *matrices(tg.f32, "MK", "KN")),
    "attention f32": (demo.attention, *[tg.Tensor[tg.f32, ("B", "H", "S", 64)]] * 3),
    "attention bf16": (demo.attention, *[tg.Tensor[tg.bf16, ("B", "H", "S", 64)]] * 3),
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_assemble_without_spills(assemble, name, arch):
    report = assemble(*KERNELS[name], arch=arch)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}


@pytest.mark.parametrize("arch", ARCHS)
def test_every_architecture_assembles(assemble, arch):
    assert f"for '{arch}'" in assemble(demo.softmax, ROWS, arch=arch)


@pytest.mark.parametrize("dtype", [tg.f32, tg.bf16, tg.f16, tg.f8e4m3fn])
def test_math_needs_no_library(assemble, dtype):
    @tg.jit
    def mixed(x):
        return tg.exp(x) + tg.log(x) + tg.sin(x) * tg.cos(x) + tg.tanh(x) + tg.erf(x) + tg.round(tg.sqrt(x)) ** x

    assert "Compiling entry" in assemble(mixed, tg.Tensor[dtype, ("N",)])


@pytest.mark.parametrize("seed", range(20, 40))
def test_random_program_assembles(assemble, seed):
    program = generate(seed)
    tensors = [x.values.astype(tg.DType(x.dtype).numpy) for x in program.tensors]
    try:
        assemble(compiled(program, "interpret"), *tensors, *program.scalars.values())
    except tg.LoweringError as error:
        assert "% or // of f" in error.message and error.location


def test_every_stage_has_a_text():
    code = demo.softmax.compile(ROWS, target="cuda", arch="sm_90")
    for stage, part in {"ir": "reduce(", "loops": "fold(", "llvm": "ptx_kernel", "asm": "shfl.sync.bfly"}.items():
        assert part in code.text(stage)


def test_a_product_and_a_sum_are_rounded_apart():
    """The assembler fuses a `mul.f32` with an `add.f32`, unless they name their rounding."""

    @tg.jit
    def affine(x):
        return x * x + x

    ptx = affine.compile(ROWS, target="cuda").text("asm")
    assert set(re.findall(r"(?:mul|add|fma)[.\w]*\.f32", ptx)) == {"mul.rn.f32", "add.rn.f32"}


@pytest.mark.parametrize("arch", ["sm_75", "sm_81", "90", "avx2"])
def test_an_unknown_architecture_is_refused(arch):
    with pytest.raises(tg.LoweringError, match=f"(?s)'{arch}' is not a GPU.*sm_80"):
        demo.softmax.compile(ROWS, target="cuda", arch=arch)


@pytest.mark.parametrize(
    "line, cause, remedy",
    [
        ("print(x)", "print", "return the value"),
        ("for i in tg.spmd(4): print(i)", "print", "return the value"),
        ("x = tg.sin(tg.cast(x, tg.f64))", "sin of f64", "cast to f32"),
        ("x = x % 3.0", "% or // of f32", 'use the target "cpu"'),
    ],
)
def test_what_is_unsupported_is_refused_at_its_line(module_from, line, cause, remedy):
    function = module_from(f"import tegula as tg\n@tg.jit\ndef f(x):\n    {line}\n    return x\n").f
    with pytest.raises(tg.LoweringError) as caught:
        function.compile(ROWS, target="cuda")
    assert caught.value.message.endswith(cause)
    assert caught.value.location.line == 4
    assert caught.value.hint.startswith(remedy)


def test_too_many_parameters_are_refused():
    @tg.jit
    def pick(xs, out: tg.Mut[tg.Tensor]):
        for i in tg.spmd(len(xs)):
            out[i] = xs[i][0]

    with pytest.raises(tg.LoweringError, match="more than 509"):
        pick.compile([np.zeros(4) for _ in range(600)], np.zeros(600), target="cuda")


def test_nothing_pretends_to_run():
    x = np.ones((2, 3), np.float32)
    for function in demo.softmax.compile(x, target="cuda"), demo.softmax.on("cuda"):
        with pytest.raises(tg.LoweringError, match="cannot run"):
            function(x)
