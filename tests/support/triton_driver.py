"""Triton's own compiler and launcher, on a driver that runs nothing."""

import ctypes
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from pdconv.kernels.triton.launches import Launch

from .builds import CXX


@contextmanager
def stand_in_driver(architecture):
    """Makes Triton compile for the architecture, and yields the driver's library."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        source = Path(__file__).parent / "host/driver.cpp"
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
        subprocess.run([*CXX, *flags, source, "-o", path], check=True)
        path.with_suffix("").symlink_to(path)
        library = ctypes.CDLL(path)
        triton.knobs.nvidia.libcuda_path = folder
        driver = CudaDriver()
        driver.get_current_device = driver.get_current_stream = lambda *_: 0
        driver.get_device_capability = lambda _: divmod(architecture, 10)
        triton.runtime.driver.set_active(driver)
        yield library


@contextmanager
def launching(architecture, on_launch):
    """Checks the parameters that reach the driver, and calls `on_launch(the compiled kernel)`."""
    call = Launch.__call__

    def checked(launch, *tensors):
        compiled = launch.compile_checked(*tensors)
        entry = re.search(r"\.entry[^(]*\((.*?)\)", compiled.asm["ptx"], re.S)[1]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
        ctypes.c_int.in_dll(library, "parameter_count").value = len(sizes)
        (ctypes.c_int * 64).in_dll(library, "parameter_bytes")[: len(sizes)] = sizes
        received = (ctypes.c_uint64 * len(sizes)).in_dll(library, "parameters")
        arguments = zip(launch.kernel.params, (*tensors, *launch.arguments), strict=True)
        passed = [argument for parameter, argument in arguments if not parameter.is_constexpr]
        call(launch, *tensors)
        # Triton adds two null pointers to scratch memory.
        assert list(received) == [*_run_time_values(passed), 0, 0], compiled.name
        on_launch(compiled)

    with stand_in_driver(architecture) as library, mock.patch.object(Launch, "__call__", checked):
        yield


def _run_time_values(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _run_time_values(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument.data_ptr()
        elif type(argument) is int:
            yield argument
