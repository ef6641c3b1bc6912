import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import cache, compiler, ptxas

WRITER = """
import sys
from tilewright.runtime import cache
for round in range(int(sys.argv[1])):
    data = bytes([round % 3]) * 100_000
    cache.store("ptx", round % 3, data)
    assert cache.load("ptx", round % 3) == data
    print(flush=True)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def work(monkeypatch):
    """Lists each run of the passes and of `ptxas`."""
    done = []

    def counted(function, name):
        return lambda *args: done.append(name) or function(*args)

    monkeypatch.setattr(compiler, "_compile", counted(compiler._compile, "compiler"))
    monkeypatch.setattr(ptxas, "_run", counted(ptxas._run, "ptxas"))
    return done


def filler(helper):
    @T.prim_func
    def fill(out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            out[0] = helper()

    return fill


def test_a_hit_gives_the_same_kernel_for_a_fifth_of_the_calls(matmul, work, count_calls):
    def build():
        kernel = tw.compile(matmul)
        return str(kernel.explain()), kernel.get_kernel_source()

    (cold, cold_calls), (hit, hit_calls) = count_calls(build), count_calls(build)
    assert hit == cold
    assert work == ["compiler", "ptxas"]
    assert 5 * hit_calls < cold_calls


def test_a_changed_helper_gets_a_new_binary(launch):
    results = [launch(filler(lambda n=n: n), out_idx=0)[0] for n in (1, 2, 1)]
    assert results == [1, 2, 1]


def test_all_that_shapes_the_binary_is_in_the_key(monkeypatch, work):
    def redone(**settings):
        work.clear()
        assert tw.compile(filler(int), **{"target": "sm_90a", **settings}).resources
        return work

    assert redone() == ["compiler", "ptxas"]
    assert redone() == []
    assert redone(target="sm_80") == ["compiler", "ptxas"]
    assert redone(pass_configs={"tl.enable_fast_math": True}) == ["compiler"]
    assert redone(pass_configs={"tl.ptxas_register_usage_level": 1})[-1] == "ptxas"
    monkeypatch.setattr(compiler, "fingerprint", lambda: "another compiler")
    assert redone() == ["compiler"]
    monkeypatch.setattr(ptxas, "identity", lambda: "another ptxas")
    assert redone() == ["ptxas"]


def test_the_fingerprint_covers_the_passes(monkeypatch):
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * (p.name == "pipelines.py"))
    changed = compiler.fingerprint.__wrapped__()
    monkeypatch.undo()
    assert changed != compiler.fingerprint.__wrapped__()


@pytest.mark.parametrize(
    "damage",
    [lambda d: b"", lambda d: d[: len(d) // 2], lambda d: d[:-9] + bytes([d[-9] ^ 1]) + d[-8:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_corrupt_entry_costs_one_recompile(work, damage):
    resources = tw.compile(filler(int)).resources
    for path in cache.entries():
        path.write_bytes(damage(path.read_bytes()))
    assert [tw.compile(filler(int)).resources for _ in range(2)] == [resources] * 2
    assert work == ["compiler", "ptxas"] * 2


def test_an_entry_under_another_name_is_not_used():
    cache.store("ptx", 1, b"one")
    (first,) = cache.entries()
    cache.store("ptx", 2, b"two")
    (second,) = set(cache.entries()) - {first}
    first.replace(second)
    assert cache.load("ptx", 2) is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(launch, monkeypatch, folder, code):
    def fail(path, data):
        path.touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert launch(filler(lambda: 5), out_idx=0) == np.array([5])
    assert not list(folder.iterdir())


def test_a_file_where_the_folder_should_be(folder):
    folder.write_text("mine")
    assert ".entry" in tw.compile(filler(int)).get_kernel_source()
    assert (tw.clear_cache(), folder.read_text()) == (0, "mine")


def test_eight_writers_at_once_and_one_killed():
    def start(rounds):
        return subprocess.Popen([sys.executable, "-c", WRITER, str(rounds)], stdout=subprocess.PIPE)

    with start(10**9) as victim:
        writers = [start(60) for _ in range(8)]
        victim.stdout.readline()
        victim.kill()
    for writer in writers:
        writer.communicate()
    assert [writer.returncode for writer in writers] == [0] * 8
    assert [cache.load("ptx", key) for key in range(3)] == [bytes([n]) * 100_000 for n in range(3)]


def test_disabling_and_clearing(folder, work):
    tw.compile(filler(int))
    (folder / "notes.ptx").write_text("mine")
    tw.disable_cache()
    try:
        tw.compile(filler(int))
    finally:
        tw.enable_cache()
    assert work == ["compiler"] * 2
    assert tw.clear_cache() == 1
    assert [path.name for path in folder.iterdir()] == ["notes.ptx"]


def test_the_entries_used_least_recently_make_room(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT", "64 KiB")
    (tmp_path / "notes.txt").write_bytes(bytes(100_000))
    for key in range(200):
        cache.store("ptx", key, bytes(1000))
        os.utime(cache._path("ptx", key), (key, key))
        assert cache.load("ptx", 0)
        assert sum(path.stat().st_size for path in cache.entries()) <= 64 * 1024
    kept = [key for key in range(200) if cache.load("ptx", key)]
    assert kept == [0, *range(kept[1], 200)] and len(kept) > 55
    assert (tmp_path / "notes.txt").exists()


def test_a_limit_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT", "-1")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_LIMIT is '-1', and must be a size"):
        cache.store("ptx", 0, b"")
