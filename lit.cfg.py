"""Runs the `.mlir` files under test/ with `lit test`, using the tools beside this Python."""

import os
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]
root = Path(__file__).parent

config.name = "tilewright"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(root)
config.test_exec_root = str(root / "build" / "lit")
config.excludes = [".venv", "build"]
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.substitutions.append(("FileCheck", "filecheck"))
# What is printed must parse again, in the custom form and in the generic one.
config.substitutions.append(
    ("%roundtrip", "tile-opt %s --mlir-print-op-generic | tile-opt | tile-opt")
)
