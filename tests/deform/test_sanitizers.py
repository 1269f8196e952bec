from ..gpu.builds import run_sanitized


def test_cpu_and_cuda_kernels_pass_under_asan_and_ubsan():
    files = [f"tests/deform/test_{name}.py" for name in ("kernels", "cpu", "cuda")]
    # These would only run other builds, or have ASan map the shadow of a 4 GB tensor.
    run_sanitized(*files, "-k", "not instruction_set and not past_32_bits")
