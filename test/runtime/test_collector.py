"""Python's cycle collector rests during a compile, and is afterwards as it was."""

import gc
import os

import pytest

import tilewright as tw
import tilewright.language as T
from tilewright import collector
from tilewright_passes import ptx


def test_it_rests_during_a_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    seen, emit = [], ptx.emit_ptx
    monkeypatch.setattr(ptx, "emit_ptx", lambda module: seen.append(gc.isenabled()) or emit(module))

    @T.prim_func
    def main(y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            T.fill(y, 1)

    tw.compile(main)
    assert seen == [False] and gc.isenabled()


def test_it_resumes_after_an_error_and_only_at_the_outermost_end():
    with pytest.raises(KeyError), collector.paused():
        with collector.paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_it_stays_off_where_the_user_turned_it_off():
    gc.disable()
    try:
        with collector.paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_pause_collects():
    with collector.paused():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
