"""A trained model sees. VISION_MODEL names SmolVLM's GGUF from llama.cpp's converter, with its projector beside it."""

import os

import pytest

from daemon import Daemon
from pictures import png, showing


@pytest.fixture(scope="module")
def seeing():
    with Daemon(os.environ["VISION_MODEL"], "--replicas", "1", "--context", "4096") as daemon:
        yield daemon


@pytest.mark.parametrize(("name", "colour"), [("red", (220, 20, 20)), ("blue", (20, 20, 220))])
def test_it_names_the_colour(seeing, name, colour):
    answer = seeing.chat(showing(png(colour, 256, 64)), max_tokens=16)
    assert name in answer["choices"][0]["message"]["content"].lower()
