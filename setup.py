"""Hands the extension modules to buildsystem/, and lists the packages."""

from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

from buildsystem import modules

PREFIX = "pdconv.kernels._"


class NinjaBuild(build_ext):
    def run(self) -> None:
        built = modules.build(lambda name: Path(self.get_ext_fullpath(PREFIX + name)))
        self.extensions = [
            module for module in self.extensions if module.name.removeprefix(PREFIX) in built
        ]


setup(
    packages=[
        *find_packages(include=["pdconv", "pdconv.*"]),
        *(f"pdconv.{name}" for name in find_packages(include=["models", "models.*"])),
    ],
    ext_modules=[Extension(PREFIX + name, []) for name in modules.wanted()],
    cmdclass={"build_ext": NinjaBuild},
)
