"""Fixtures for every test: a cache of their own, the targets, and functions made from text."""

import importlib.util
import textwrap

import pytest

import tegula as tg


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """Each run, and each worker of a parallel run, starts with an empty compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEGULA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TEGULA_TARGET", raising=False)
        yield


@pytest.fixture(params=["interpret", "cpu"])
def target(request):
    """Runs the test once on each target."""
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
