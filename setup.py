"""Builds the kernels with ninja. They link no libtorch, so the build needs no torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "pdconv.kernels"
SOURCES = Path("csrc")
CXX = shlex.split(os.environ.get("CXX", "c++"))
COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{SOURCES}"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden"]
CPU_FLAGS = ["-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# One module for each instruction set, so that no wide instruction leaks into a narrower build
# through a shared inline function. On ARM the baseline is NEON.
INSTRUCTION_SETS = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512}
DEFAULT_ARCHITECTURES = "7.5 8.0 8.7 9.0+PTX"


def targets() -> list[str]:
    """The modules that this machine can build, or those of them that PDCONV_BUILD lists."""
    if sys.platform != "linux" or not shutil.which(CXX[0]):
        return []
    available = list(INSTRUCTION_SETS)
    if shutil.which("nvcc"):
        available.append("cuda")
    chosen = os.environ.get("PDCONV_BUILD", " ".join(available)).replace(",", " ").split()
    if unknown := set(chosen) - set(available):
        sys.exit(f"PDCONV_BUILD names {sorted(unknown)}, but this machine builds {available}")
    return chosen


def architecture_flags() -> list[str]:
    flags = []
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    for entry in listed.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write numbers, such as 8.7 or 9.0+PTX")
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


class NinjaBuild(build_ext):
    def run(self) -> None:
        # A module that this build leaves out would still be loaded, with its old code.
        for target in {*INSTRUCTION_SETS, "cuda"} - set(targets()):
            Path(self.get_ext_fullpath(f"{PACKAGE}._{target}")).unlink(missing_ok=True)
        super().run()

    def build_extensions(self) -> None:
        # Not build_temp: pip makes that anew for every editable install.
        self.folder = Path("build", f"ninja-{sys.implementation.cache_tag}")
        self.folder.mkdir(parents=True, exist_ok=True)
        self.steps: dict[Path, str] = {}
        modules = {extension.name: self.link(extension.name) for extension in self.extensions}
        script = self.folder / "build.ninja"
        script.write_text(
            f"builddir = {self.folder}\n"
            "rule compile\n  command = $tool -MMD -MF $out.d -c $in -o $out\n"
            "  depfile = $out.d\n  deps = gcc\n"
            "rule link\n  command = $tool -shared $in -o $out\n" + "".join(self.steps.values())
        )
        program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        subprocess.run([program, "-f", script, "-j", jobs], check=True)
        for name, module in modules.items():
            destination = Path(self.get_ext_fullpath(name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(module, destination)

    def step(self, rule: str, name: str, inputs: list[Path], tool: list[str]) -> Path:
        output = self.folder / name
        command = shlex.join(tool).replace("$", "$$")
        self.steps[output] = (
            f"build {output}: {rule} {' '.join(map(str, inputs))}\n  tool = {command}\n"
        )
        return output

    def link(self, module: str) -> Path:
        target = module.rpartition("._")[2]
        host = [*CXX, *COMMON_FLAGS, *HOST_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        if target == "cuda":
            device, pattern = "cuda", "*.cu"
            linker = ["nvcc", "--cudart=static", *architecture_flags()]
            compiler = [*linker, *COMMON_FLAGS, "-Xcompiler=" + ",".join(HOST_FLAGS)]
        else:
            device, pattern = "cpu", "*.cpp"
            linker = [*CXX, "-fopenmp", *shlex.split(os.environ.get("LDFLAGS", ""))]
            compiler = [*host, *CPU_FLAGS, *INSTRUCTION_SETS[target]]
        headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        bindings = SOURCES / "bindings" / f"{device}.cpp"
        objects = [self.step("compile", f"bindings/{device}.o", [bindings], host + headers)]
        for source in sorted((SOURCES / device).glob(pattern)):
            objects.append(self.step("compile", f"{target}/{source.stem}.o", [source], compiler))
        return self.step("link", f"{target}.so", objects, linker)


setup(
    ext_modules=[Extension(f"{PACKAGE}._{target}", []) for target in targets()],
    cmdclass={"build_ext": NinjaBuild},
)
