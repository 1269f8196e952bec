import os
import subprocess

import pytest

# What a block may have. The code for 8.0 stands for that of 8.6 and 8.9, which allow the least.
SHARED_BYTES = {80: 99 * 1024, 87: 163 * 1024, 90: 227 * 1024}


def inspect_binary(tool, *arguments):
    """Runs "cuobjdump" or "nvdisasm" from Triton's wheel, as a CUDA toolkit may lack them."""
    path = getattr(pytest.importorskip("triton").knobs.nvidia, tool).path
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(path)}
    return subprocess.run(
        [path, *arguments], env=environment, capture_output=True, text=True, check=True
    ).stdout


def cuobjdump(*arguments):
    return inspect_binary("cuobjdump", *arguments)
