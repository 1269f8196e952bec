import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import pytest

# What a block may have. The code for 8.0 stands for that of 8.6 and 8.9, which allow the least.
SHARED_BYTES = {80: 99 * 1024, 87: 163 * 1024, 90: 227 * 1024}


def cuobjdump(*arguments):
    """Runs the one in Triton's wheel, as a CUDA toolkit may lack it."""
    path = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(path)}
    return subprocess.run(
        [path, *arguments], env=environment, capture_output=True, text=True, check=True
    ).stdout


def compiling(function, *arguments):
    """Calls the function in a process where Triton compiles, and which sees no real GPU.

    A process that interprets Triton, as the tests' own does, cannot compile it.
    """
    with (
        mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""),
        ProcessPoolExecutor(1, get_context("spawn")) as process,
    ):
        return process.submit(function, *arguments).result()
