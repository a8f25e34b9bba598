"""Run `lit test` in an environment that has the plugin and `filecheck` installed."""

import os
import sysconfig

import lit.formats

config = globals()["config"]
config.name = "itc-snake"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
