import os
import subprocess

import pytest


def cuobjdump(*arguments):
    """Runs the copy in Triton's wheel, as a CUDA toolkit may lack it."""
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tool)}
    return subprocess.run(
        [tool, *arguments], env=environment, capture_output=True, text=True, check=True
    ).stdout
