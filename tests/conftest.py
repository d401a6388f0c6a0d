"""Fixtures for every test: a cache of their own, the targets, and functions made from text."""

import collections
import gc
import importlib.util
import math
import sys
import textwrap
import zlib
from pathlib import Path

import pytest

import tegula as tg

sys.path.append(str(Path(__file__).parent / "cuda"))

ASSEMBLED = 16  # tests, of which one has its kernels assembled


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on this machine's GPU, in place of the emulated one")
    parser.addoption("--calls", type=int, default=10_000, help="how many calls must leak nothing")
    parser.addoption("--every-dtype", action="store_true", help="compile each operator for all of its dtypes")
    parser.addoption("--full", action="store_true", help="run every case of each test, and assemble every GPU kernel")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on the cuda target; given to each test that does")
    config.addinivalue_line("markers", "unusual_dtype: without --every-dtype, only the interpreter runs it")
    config.addinivalue_line("markers", "sampled(n): without --full, a compiled target runs one in n of its cases")
    if config.option.gpu:
        config.pluginmanager.import_plugin("real_gpu")


def target_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("target", parameters.get("jit"))


def shuffled(text):
    return zlib.crc32(text.encode())


def beyond_the_sample(items):
    """The sample is always the same. The interpreter runs every case, and the GPU runs other ones than the CPU."""
    groups = collections.defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sampled")) and target_of(item) != "interpret":
            groups[item.function, target_of(item), *mark.args].append(item)
    for (_, target, share), cases in groups.items():
        cases.sort(key=lambda item, target=target: shuffled(item.name.replace(str(target), "")))
        yield from cases[:: -1 if target == "cuda" else 1][math.ceil(len(cases) / share) :]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = set()
    for item in items:
        if "gpu" in item.fixturenames or target_of(item) == "cuda":
            item.add_marker("gpu")
        if item.get_closest_marker("unusual_dtype") and target_of(item) != "interpret":
            left_out |= set() if config.option.every_dtype else {item}
    if not config.option.full:
        left_out |= set(beyond_the_sample(item for item in items if item not in left_out))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """The frameworks have been imported, and no collection of garbage needs to go through them."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_generate_tests(metafunc):
    marks = metafunc.definition.iter_markers("parametrize")
    own = any(
        "target" in (mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0])
        for mark in marks
    )
    if "target" in metafunc.fixturenames and not own:
        metafunc.parametrize("target", ["interpret", "cpu", "cuda"], indirect=True)


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Each run, and each worker of a parallel run, starts with an empty compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEGULA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TEGULA_TARGET", raising=False)
        patch.setenv("TEGULA_CUDA_ARCH", "sm_80")
        yield


@pytest.fixture(autouse=True)
def assembled(request):
    """Each kernel that a test compiles for any GPU must assemble for both sm_80 and sm_90, with no spill.

    Without `--full`, that is checked for the GPU's own tests and for a sample of the others.
    """
    options, test = request.config.option, request.node
    is_checked = options.full or test.path.parent.name == "cuda" or shuffled(test.name) % ASSEMBLED == 0
    if options.gpu or sys.platform != "linux" or not is_checked:
        yield
        return
    import assembler

    with pytest.MonkeyPatch.context() as patch:
        ledger = assembler.Ledger(patch)
        yield
        ledger.settle()


@pytest.fixture
def gpu(request, monkeypatch):
    """Makes the cuda target work: for sm_80 in half of the tests, and for the device's own arch in the others.

    It gives the fake driver, or `None` with `--gpu`.
    """
    real = request.config.pluginmanager.get_plugin("real_gpu")
    if shuffled(request.node.nodeid) & 1 or (real and not real.runs_all_of_sm_80()):
        monkeypatch.delenv("TEGULA_CUDA_ARCH")
    yield None if real else pytest.importorskip("fake_driver").install()
    tg.synchronize()  # a failure that the test has not seen must not reach the next one


@pytest.fixture
def target(request):
    """Runs the test once on each target."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def jit(target):
    """`tg.jit`, bound to each target in turn."""
    return lambda function: tg.jit(function).on(target)


@pytest.fixture
def module_from(tmp_path):
    """Saves text or bytes as a new Python file, and imports it."""

    def load(source, name=None):
        path = tmp_path / (name or f"module{len(list(tmp_path.glob('*.py')))}.py")
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load
