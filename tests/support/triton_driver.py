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
def launching(architecture, on_launch):
    """Checks the parameters that reach the driver, and calls `on_launch(the compiled kernel)`."""
    call = Launch.__call__

    def checked(launch, *operands):
        arguments = (*operands, *launch.constants)
        compiled = launch.kernel.run(*arguments, grid=(1,), warmup=True, **launch.options)
        entry = re.search(r"\.entry[^(]*\((.*?)\)", compiled.asm["ptx"], re.S)[1]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
        ctypes.c_int.in_dll(library, "parameter_count").value = len(sizes)
        (ctypes.c_int * 64).in_dll(library, "parameter_bytes")[: len(sizes)] = sizes
        received = (ctypes.c_uint64 * len(sizes)).in_dll(library, "parameters")
        # Triton adds two null pointers to scratch memory.
        expected = [*_run_time_values(launch.kernel, arguments), 0, 0]
        for _ in range(2):  # a launch's first call takes another path than its later ones
            received[0] = 0
            call(launch, *operands)
            assert list(received) == expected, compiled.name
        on_launch(compiled)

    with TemporaryDirectory() as folder, mock.patch.object(Launch, "__call__", checked):
        path, source = Path(folder, "libcuda.so.1"), Path(__file__).parent / "host/driver.cpp"
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}"]
        subprocess.run([*CXX, *flags, source, "-o", path], check=True)
        path.with_suffix("").symlink_to(path)
        library = ctypes.CDLL(path)
        triton.knobs.nvidia.libcuda_path = folder
        driver = CudaDriver()
        driver.get_current_device = driver.get_current_stream = lambda *_: 0
        driver.get_device_capability = lambda _: divmod(architecture, 10)
        triton.runtime.driver.set_active(driver)
        yield


def _run_time_values(kernel, arguments):
    """Triton makes a constant of an integer that is 1, unless it is told not to."""

    def values(argument, keeps_ones):
        if isinstance(argument, tuple):
            return [value for item in argument for value in values(item, False)]
        if isinstance(argument, torch.Tensor):
            return [argument.data_ptr()]
        return [argument] if type(argument) is int and (argument != 1 or keeps_ones) else []

    for parameter, argument in zip(kernel.params, arguments, strict=True):
        if not parameter.is_constexpr:
            yield from values(argument, parameter.do_not_specialize)
