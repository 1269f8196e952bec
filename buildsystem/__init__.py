"""Builds the kernels with ninja. They link no libtorch, so the build needs no torch.

This one description serves setup.py, `python -m buildsystem` and the tests' own builds.
"""
