"""A child that is forked while another thread is inside Tilewright can compile and launch."""

import subprocess
import sys

import pytest

SCRIPT = """\
import os, signal, sys, threading, time
import numpy as np
import tilewright as tw
import tilewright.language as T
from tilewright.runtime import ptxas

parent, inside, forked = os.getpid(), threading.Event(), threading.Event()

def work():
    @T.prim_func
    def main(out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            out[0] = 7

    kernel = tw.compile(main, out_idx=0)
    assert kernel()[0] == 7 and kernel.resources.registers

class SlowImport:
    def find_spec(self, name, path, target=None):
        if name == "tilewright_passes.transform.control.unroll":
            inside.set()
            time.sleep(0.2)

def assemble(*args, real=ptxas.assemble):
    if os.getpid() == parent:
        inside.set()
        forked.wait()
    return real(*args)

tw.disable_cache()
if sys.argv[1] == "import":
    sys.meta_path.insert(0, SlowImport())
else:
    ptxas.assemble = assemble
threading.Thread(target=work, daemon=True).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(100)
    work()
    os._exit(0)
os._exit(bool(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("moment", ["import", "assembly"])
def test_fork(moment, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    (path := tmp_path / "forks.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, path, moment], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
