from dataclasses import replace

import pytest
import torch
from pdconv.models.cli import main

from pdconv import models

from ..support.commands import write_pairs


@pytest.fixture
def succeeds(capsys):
    """Runs a command line in this process, and returns what it printed."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return run


@pytest.fixture
def fails(capsys):
    """Runs a command line that must fail with a one-line error, and returns that line."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as usage_error:
            status = usage_error.code
        (line,) = capsys.readouterr().err.splitlines()
        assert status in (1, 2)
        assert line.startswith("pdconv: error: ")
        return line

    return run


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """A narrow SDNet at 32x32, trained just enough that its maps follow the photo."""
    folder = tmp_path_factory.mktemp("tiny")
    write_pairs(folder / "images", folder / "masks", range(16))
    return models.train(
        folder,
        folder / "run",
        preset="short",
        options={"width": 0.2},
        size=32,
        epochs=20,
        batch_size=8,
        lr=1e-2,
        held_out=0,
        validate_every=20,
        progress=False,
    )


@pytest.fixture(scope="session")
def video_weights(tmp_path_factory):
    torch.manual_seed(0)
    network = models.create("stdnet")
    network.preprocessing = replace(network.preprocessing, size=16, clip_length=4)
    path = tmp_path_factory.mktemp("video") / "stdnet.safetensors"
    models.save(network, path)
    return path
