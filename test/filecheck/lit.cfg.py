"""Runs the RUN lines of each .mlir file here, with the tools of the Python that runs lit."""

import os
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "ITC"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(__file__).parents[2] / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment["OMP_NUM_THREADS"] = "1"
