"""The disk cache, as several processes see it."""

import os
import stat

import pytest

from tegula.runtime import cache

KERNEL = """
    import sys
    GAIN = float(sys.argv[1])
    def helper(x):
        return x + 1
    @tg.jit
    def f(x):
        return helper(x) * GAIN
    print(f(np.ones(40, np.float32))[-1], f.compilations)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_DIR", str(path := tmp_path / "caché dir"))
    return path


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_new_process_follows_changes_and_compiles_nothing_else(python, folder):
    assert python(KERNEL, 2) == ["4.0", "1"]
    assert python(KERNEL, 3) == ["6.0", "1"]
    assert python(KERNEL.replace("x + 1", "x + 2"), 2) == ["6.0", "1"]
    probe = '    print([name for name in sys.modules if "passes" in name or "lower" in name or "translate" in name])'
    assert python(KERNEL + probe, 2) == ["4.0", "0", "[]"]
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [folder, *folder.rglob("*")])


def test_each_layout_finds_its_own_variant(python):
    source = """
        import sys
        f = tg.jit(lambda x: tg.row_sum(x * 23))
        x = np.arange(4000, dtype=np.float32).reshape(40, 100) % 7
        for view in [x, x.T, x[:, ::2], x[:, :3], x[:1]][:: int(sys.argv[1])]:
            assert (f(view) == (view * 23).sum(1, keepdims=True)).all()
        print(f.compilations)
    """
    assert int(python(source, 1)[0]) > 1
    assert python(source, -1) == ["0"]


def test_an_error_in_cached_code_is_at_its_present_line(python):
    source = """
        @tg.jit
        def f(x, i):
            return x[i] + 29
        try:
            f(np.ones(3), 5)
        except tg.BoundsError as error:
            print(error.location.line, error.location.file[-4:], f.compilations)
    """
    assert python(source, name="a.py") == ["6", "a.py", "1"]
    assert python("\n\n" + source, name="b.py") == ["8", "b.py", "0"]


def test_eight_processes_share_a_cache_and_damage_is_repaired(start_python, python, folder):
    processes = [start_python(KERNEL if first else None, 2) for first in [True] + [False] * 7]
    assert [process.communicate()[0].split()[:1] for process in processes] == [["4.0"]] * 8
    assert len(entries(folder)) == 2  # the kernel, and the runtime
    for path in entries(folder):
        path.write_bytes(path.read_bytes()[:-100])
    assert python(KERNEL, 2) == ["4.0", "1"]
    assert python(KERNEL, 2) == ["4.0", "0"]


def test_a_folder_that_cannot_be_made_means_no_cache(python, tmp_path):
    (tmp_path / "file").touch()
    assert python(KERNEL, 2, TEGULA_CACHE_DIR=tmp_path / "file" / "cache") == ["4.0", "1"]


def test_no_damaged_entry_is_read(folder):
    key, other = cache.key_for("one"), cache.key_for("two")
    cache.write(other, "entry", b"other content")
    misplaced = entries(folder)[0].read_bytes()
    cache.write(key, "entry", b"content")
    assert list(cache.read(key)) == [b"content"]
    (path,) = folder.rglob(f"{key}/entry")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"\0", misplaced]:
        path.write_bytes(damaged)
        assert list(cache.read(key)) == []


def test_an_entry_that_others_may_have_written_is_not_read(folder, monkeypatch):
    cache.write(key := cache.key_for("one"), "entry", b"content")
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert list(cache.read(key)) == []
    entries(folder)[0].chmod(0o666)
    assert list(cache.read(key)) == []


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    cache.write(cache.key_for("one"), "entry", b"content")
    assert entries(folder) == []


def test_the_cache_is_bounded_and_removes_only_its_own(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_KEYS", 8)
    (folder / "compiled" / "notes").mkdir(parents=True)
    for number in range(30):
        cache.write(cache.key_for(number), "entry", b"content")
    assert 0 < len(entries(folder)) <= 8 and (folder / "compiled" / "notes").exists()


def test_source_from_a_string_a_cell_or_an_edited_file(python):
    source = """
        import linecache, pathlib
        text = "@tg.jit\\ndef f(x):\\n    return x + 31\\n"
        try:
            exec(text)
            f(1)
        except tg.CompileError as error:
            print("linecache" in error.hint)
        linecache.cache["<made>"] = len(text), None, text.splitlines(True), "<made>"
        exec(compile(text, "<made>", "exec"))
        print(f(1))

        @tg.jit
        def g(x):
            return x + 100
        me = pathlib.Path(__file__)
        me.write_text(me.read_text().replace("x + 100", "x + 2000"))
        print(g(1))

        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for number in 1, 2:
            shell.run_cell("import tegula as tg\\n" + text.replace("31", str(number)) + "print(f(1))")
    """
    assert python(source, IPYTHONDIR=os.environ["TEGULA_CACHE_DIR"]) == ["True", "32", "101", "2", "3"]
