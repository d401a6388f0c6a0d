"""Checks PTX with NVIDIA's assembler."""

import functools
import importlib.metadata
import itertools
import os
import re
import subprocess

from tegula.runtime.lock import building
from tegula.targets.cuda import host
from tegula.targets.cuda.machines import cuda_machine
from tegula.targets.llvm import toolchain

REGISTERS = 1 << 16  # of a multiprocessor
ADDED_WAIT = "C7517"  # which costs nothing where each product is waited for at once
_PASSED = set()


@functools.cache
def _ptxas():
    """That of the `test` extra, or else a toolkit's."""
    try:
        return next(file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
    except importlib.metadata.PackageNotFoundError:
        return "ptxas"


def check(ptx):
    """It must assemble, with no spill and no serialised product."""
    command = [_ptxas(), "-v", "-arch", re.search(r"\.target (\w+)", ptx)[1], "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    warnings = set(re.findall(r"C75\d\d|[1-9]\d* bytes spill", done.stderr))
    assert warnings <= (set() if re.search(r"wgmma.wait_group\S* [1-9]", ptx) else {ADDED_WAIT}), done.stderr
    used = dict(re.findall(r"(?s)entry function '(\w+)'.*?Used (\d+) registers", done.stderr))
    for kernel in ptx.split(".entry ")[1:]:
        if "setmaxnreg" in kernel:  # its roles share out all that a block can start with, and would wait for more
            name, threads = re.match(r"(?s)(\w+).*?\.maxntid (\d+)", kernel).groups()
            assert int(used[name]) == REGISTERS // int(threads) // 8 * 8, done.stderr


class Ledger:
    """Notes each function that is compiled for a GPU, so that `settle` can check it for both sm_80 and sm_90."""

    def __init__(self, patch):
        self._functions, self._texts = [], []
        generate, assembly = host.generate, toolchain.assembly

        def generating(function, machine, *rest):
            code = generate(function, machine, *rest)
            self._functions.append((function, machine, code.llvm))
            return code

        def assembling(llvm, machine):
            self._texts.append((llvm, machine, text := assembly(llvm, machine)))
            return text

        self._generate, self._assembly = generate, assembly
        patch.setattr(host, "generate", generating)
        patch.setattr(toolchain, "assembly", assembling)

    def settle(self, rank=0, ranks=1):
        """Ranks that have compiled the same functions share the work."""
        functions, made = (
            self._functions[rank::ranks],
            {(llvm, machine.cpu): text for llvm, machine, text in self._texts},
        )
        self._functions, self._texts = [], []
        for (function, own, llvm), machine in itertools.product(functions, map(cuda_machine, ["sm_80", "sm_90"])):
            with building():
                code = llvm if machine == own else self._generate(function, machine).llvm
                if (key := hash((code, machine.cpu))) not in _PASSED:
                    check(made.get((code, machine.cpu)) or self._assembly(code, machine))
                    _PASSED.add(key)
