import pytest

from daemon import SMALL, Daemon


@pytest.fixture(scope="module")
def server():
    """One replica of the small model, shared by a file's tests."""
    with Daemon(SMALL, "--replicas", "1", "--context", "4096") as daemon:
        yield daemon
