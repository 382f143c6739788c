"""Daemons that many tests share. A test that kills, reloads or reconfigures one starts its own."""

import pytest

from daemon import GRANITE, SMALL, TINY, Daemon


@pytest.fixture(scope="session")
def server():
    """One replica of the small model."""
    with Daemon(SMALL, "--replicas", "1", "--context", "4096") as daemon:
        yield daemon


@pytest.fixture(scope="session")
def granite():
    """One replica of the quick start's model, which was trained on tools. It answers to any name."""
    with Daemon(GRANITE, "--replicas", "1", config="[[model]]\naliases = ['*']") as daemon:
        yield daemon


@pytest.fixture(scope="session")
def tiny():
    """One replica of a random model with a token for each byte, for when the words do not matter."""
    with Daemon(TINY, "--replicas", "1", "--context", "4096") as daemon:
        yield daemon
