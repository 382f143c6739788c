"""Images in chat, on a tiny random model and projector. check_vision.py has a trained pair."""

import base64
import os
import shutil
import socket
from pathlib import Path

import pytest
from PIL import Image

from chatting import refusal, user
from daemon import BAD_INPUT, TINY, TINY_MODELS, Daemon, assert_refused, cap_memory, reported, run
from pictures import data_url, png, saved, showing, turned

PROJECTOR = TINY_MODELS / "heads/projector.gguf"
RED, BLUE = png((255, 0, 0)), png((0, 0, 255))
MODEL = "[[model]]\nreplicas = 1\ncontext = 512\n"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shutil.copy(PROJECTOR, folder / "MMProj-F32.gguf")
    with Daemon(shutil.copy(TINY, folder), config=f'{MODEL}speculation = "ngram"') as daemon:
        yield daemon


def odds(daemon, messages):
    answer = daemon.chat(messages, max_tokens=4, ignore_eos=True, logprobs=True)
    return [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]], answer


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_seen_alike(daemon, first, second):
    """The cache knows an image by its pixels."""
    odds(daemon, showing(first))
    _, answer = odds(daemon, showing(second))
    assert answer["usage"]["prompt_tokens"] - cached(answer) < 32


def test_the_answer_follows_the_pixels(seeing):
    red, first = odds(seeing, showing(RED))
    assert (
        red != odds(seeing, showing(BLUE))[0]
        and odds(seeing, showing(RED, BLUE))[0] != odds(seeing, showing(BLUE, RED))[0]
    )
    again, second = odds(seeing, showing(RED))
    assert again == pytest.approx(red, abs=0.02) and cached(second) > 0.8 * first["usage"]["prompt_tokens"]
    assert_seen_alike(seeing, png((0, 0, 0, 0)), png((255, 255, 255)))


@pytest.mark.parametrize(
    ("model", "projector"), [("llama", "projector"), ("gemma4", "projector"), ("qwen35", "growing-projector")]
)
def test_a_conversation_with_images_goes_on_from_the_cache_to_the_same_answers(model, projector):
    """Qwen's positions are not its tokens' indexes, and Gemma's layers forget."""

    def converse(cache):
        config = f"{MODEL.replace('512', '2048')}{cache}projector = '{TINY_MODELS}/heads/{projector}.gguf'"
        with Daemon(TINY_MODELS / f"{model}.gguf", config=config) as daemon:
            messages, turns = [], []
            for question in (user("ab " * 50), showing(RED), user("And?"), showing(BLUE), user("So?")):
                messages += question
                turns.append(odds(daemon, messages))
                messages.append({"role": "assistant", "content": "I see."})
                odds(daemon, showing(BLUE, text="Something else"))
            messages[2] = showing(png((255, 0, 1)))[0]
            return [*turns, odds(daemon, messages[:-1])]

    turns, fresh = converse(""), converse("prompt_cache_mib = 0\n")
    for (own, _), (expected, _) in zip(turns, fresh, strict=True):
        assert own == pytest.approx(expected, abs=0.05)
    lengths = [answer["usage"]["prompt_tokens"] for _, answer in turns]
    reused = [cached(answer) for _, answer in turns]
    assert all(lengths[turn - 1] - 32 < reused[turn] for turn in range(1, 5)), (lengths, reused)
    assert reused[5] < lengths[1] - 16, "other pixels are another image"


def test_a_stored_conversation_of_version_1_is_found_and_restored(tmp_path):
    """Its files are named by the model, the projector, the adapter, the settings and the pixels."""
    sources = [TINY, PROJECTOR, TINY_MODELS / "heads/llama-adapter.gguf"]
    model, projector, adapter = copies = [shutil.copy(source, tmp_path) for source in sources]
    for copy in copies:
        os.utime(copy, (0, 0))
    table = f"{MODEL}projector = '{projector}'\nlora = '{adapter}'\nkernels = 'off'\nkv_cache = 'q8_0'"

    def ask(cache):
        with Daemon(model, config=f"prompt_cache_folder = '{cache}'\n{table}") as daemon:
            return odds(daemon, showing(RED))

    expected, fresh = ask(tmp_path / "empty")
    own, restored = ask(shutil.copytree(Path(__file__).with_name("fixtures"), tmp_path / "stored"))
    assert cached(fresh) == 0 and restored["usage"]["prompt_tokens"] - cached(restored) < 32
    assert own == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("kind", ["jpeg", "gif", "webp"])
def test_a_file_shows_what_a_png_of_its_upright_pixels_does(seeing, kind):
    lying = Image.new("RGB", (64, 32), "white")
    lying.paste("black", (0, 0, 32, 32))
    upright = lying if kind == "gif" else lying.transpose(Image.Transpose.ROTATE_270)
    assert_seen_alike(
        seeing, saved(lying, kind, exif=turned(), lossless=True, quality=100), saved(upright, "png")
    )


def test_text_turns_are_drafted_and_cached_between_images(seeing):
    text = user("ab ab ab " * 20)
    before = seeing.chat(text, max_tokens=40, ignore_eos=True)
    odds(seeing, showing(RED))
    after = seeing.chat(text, max_tokens=40, ignore_eos=True)
    assert after["choices"] == before["choices"] and cached(after) > 128
    assert seeing.chat(text, max_tokens=40, logit_bias={"70": 100})["timings"]["draft_n_accepted"] > 0


def test_the_other_dialects_show_the_same_image(seeing):
    _, chat = odds(seeing, showing(RED, text="Look"))
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(RED).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": "Look"}]
    counted = seeing.http.post(
        "/v1/messages/count_tokens", json={"model": "llama", "messages": user(content)}
    )
    content = [{"type": "input_image", "image_url": data_url(RED)}, {"type": "input_text", "text": "Look"}]
    response = seeing.client.responses.create(model="llama", input=user(content), max_output_tokens=16)
    assert counted.json()["input_tokens"] == response.usage.input_tokens == chat["usage"]["prompt_tokens"]


def test_bad_images_are_refused_with_the_cause_under_a_cap_on_memory(seeing):
    pid = seeing.replicas()[0]["pid"]
    odds(seeing, showing(RED))
    cap_memory(pid, 400)
    webp = saved(Image.new("RGB", (8, 8)), "webp", exif=turned())
    sides, exif = webp.index(b"VP8 ") + 14, webp.index(b"EXIF") + 4
    for files, cause in [
        ([RED[:60]], "image 1 is broken"),
        ([RED, b"<svg/>"], "image 2 is not a PNG"),
        (["data:image/png;base64,@@@@"], "not valid base64"),
        ([png((0, 0, 0), 30_000, 30_000, rows=1)], "30000 by 30000 pixels"),
        ([png((0, 0, 0), 9000, 1)], "8192 on a side"),
        ([png((0, 0, 0), 8192, 1)], "200 times the other"),
        ([webp[:sides] + b"\xff\x3f" * 2 + webp[sides + 4 :]], "16383 by 16383 pixels"),
        ([webp[:exif] + b"\xf0\xff\xff\xff" + webp[exif + 4 :]], "cut short"),
        ([RED + bytes(11 << 20)], "limit of 10 MiB"),
        ([RED] * 33, "an image too many"),
        ([RED] * 32, "the context holds 512"),
    ]:
        assert cause in refusal(seeing, messages=showing(*files))["message"]
    for sides in [(4096, 4096), (1, 1), (8192, 41)]:
        odds(seeing, showing(png((0, 90, 0, 200), *sides)))
    assert seeing.replicas()[0]["pid"] == pid


@pytest.mark.parametrize(
    ("kind", "small", "planned"), [("growing", 8 * 8, 46 * 46), ("uncapped", 16 * 16, 1024)]
)
def test_an_image_gets_no_more_tokens_than_the_plan_has_buffers_for(kind, small, planned):
    config = (
        f"[[model]]\nreplicas = 1\ncontext = 8192\nprojector = '{TINY_MODELS}/heads/{kind}-projector.gguf'"
    )
    with Daemon(TINY, config=config) as daemon:
        with_small, with_large = (
            daemon.chat(showing(png((9, 9, 9), side, side)), max_tokens=1)["usage"]["prompt_tokens"]
            for side in (64, 2048)
        )
    assert 0.85 * planned <= with_large - with_small + small <= planned, "llama.cpp would allow 64 by 64"


def test_a_url_is_never_fetched(seeing):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        assert "fetches nothing" in refusal(seeing, messages=showing(url))["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_projector_that_does_not_fit_is_an_error_only_if_it_was_named(tmp_path):
    shutil.copy(PROJECTOR, tmp_path / "mmproj.gguf")
    model, config = shutil.copy(TINY_MODELS / "gemma3.gguf", tmp_path), tmp_path / "numaserve.toml"
    with Daemon(model, config=MODEL) as daemon:
        assert "no `projector` that fits" in refusal(daemon, messages=showing(RED))["message"]
    config.write_text(f'{MODEL}projector = "{PROJECTOR}"')
    result = run("serve", model, "--config", config, "--listen", "127.0.0.1:0")
    assert_refused(result, BAD_INPUT, "`projector` cannot be used")
    with_it = reported("plan", TINY, "--config", config)["replicas"][0]["memory"]["compute_bytes"]
    config.write_text(f'{MODEL}projector = "None"')
    assert with_it > reported("plan", TINY, "--config", config)["replicas"][0]["memory"]["compute_bytes"] + (
        100 << 20
    )
