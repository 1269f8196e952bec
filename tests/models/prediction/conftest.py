import pytest

from ...support.commands import contents


@pytest.fixture
def predict(succeeds, tiny_weights):
    return lambda *arguments: succeeds("predict", *arguments, "--weights", tiny_weights)


@pytest.fixture
def refuses(fails, tiny_weights, tmp_path):
    """Also checks that the failed command changed no file."""

    def run(*arguments):
        before = contents(tmp_path)
        line = fails("predict", "--weights", tiny_weights, *arguments)
        assert contents(tmp_path) == before
        return line

    return run
