from .builds import run_sanitized


def test_cuda_kernels_pass_under_asan_and_ubsan():
    run_sanitized("tests/gpu/test_pool.py", "tests/gpu/test_depthwise.py", "-k", "emulated")
