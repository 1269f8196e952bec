import os
import subprocess

import pytest


def inspect_binary(tool, *arguments):
    """Runs "cuobjdump" or "nvdisasm" from Triton's wheel, as a CUDA toolkit may lack them."""
    path = getattr(pytest.importorskip("triton").knobs.nvidia, tool).path
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(path)}
    return subprocess.run(
        [path, *arguments], env=environment, capture_output=True, text=True, check=True
    ).stdout


def cuobjdump(*arguments):
    return inspect_binary("cuobjdump", *arguments)
