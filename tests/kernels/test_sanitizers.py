from ..support.builds import run_sanitized


def test_cuda_stencils_under_the_sanitizers():
    files = [f"tests/kernels/test_cuda_{name}.py" for name in ("pool", "depthwise")]
    files += [f"tests/ops/test_{name}.py" for name in ("fold", "rounding")]
    run_sanitized(*files, "-k", "emulated or ((test_fold or test_rounding) and cpu)")


def test_cpu_and_cuda_kernels_pass_under_asan_and_ubsan():
    files = [f"tests/kernels/test_{kind}deform.py" for kind in ("", "cpu_", "cuda_")]
    files.append("tests/kernels/test_dcn.py")
    # These would only run other builds, or have ASan map the shadow of a 4 GB tensor.
    run_sanitized(*files, "-k", "not instruction_set and not past_32_bits")
