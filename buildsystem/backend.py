"""pip's way in: setuptools' backend, which also asks for NVIDIA's compiler where that is needed."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from .modules import requirements


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + requirements()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + requirements()
