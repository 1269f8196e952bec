"""Builds the kernels into the checkout, with ninja and pybind11 but no setuptools."""

import sysconfig

from .graph import ROOT
from .modules import build

build(lambda name: ROOT / "pdconv/kernels" / f"_{name}{sysconfig.get_config_var('EXT_SUFFIX')}")
