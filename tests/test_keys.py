"""API keys, and fairness between them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from daemon import SMALL, Daemon, wait_until

CONFIG = """
queue = 8
key = [
    {name = "flood", secret = "sk-flood"},
    {name = "modest", secret = "sk-modest"},
    {name = "batch", secret = "sk-batch", background = true},
    {name = "left", secret = "sk-left", cache_group = "team"},
    {name = "right", secret = "sk-right", cache_group = "team"},
]
"""


@pytest.fixture(scope="module")
def server():
    with Daemon(SMALL, "--replicas", "2", config=CONFIG) as daemon:
        yield daemon


def test_only_a_known_key_is_served_and_only_its_name_is_logged(server):
    with pytest.raises(openai.AuthenticationError) as refusal:
        server.client.models.list()
    assert refusal.value.code == "invalid_api_key"
    assert (
        server.http.post("/v1/completions").status_code == server.complete(key="sk-wrong").status_code == 401
    )
    for headers in [{"authorization": "bearer  sk-modest"}, {"x-api-key": "sk-modest"}]:
        assert server.http.get("/v1/models", headers=headers).status_code == 200
    assert server.complete(key="sk-modest", max_tokens=1).status_code == 200
    assert 'key="modest"' in server.log()
    assert "sk-" not in server.log() + server.http.get("/metrics").text + server.http.get("/status").text


def test_behind_a_flood_another_key_waits_only_for_those_that_run_and_background_work_goes_last(server):
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as flood:
        running = []
        for busy in (1, 2):
            running.append(flood.enter_context(server.unread_request("sk-flood", max_tokens=2000)))
            wait_until(lambda busy=busy: server.states().count("busy") == busy)
        for _ in range(8):
            flood.enter_context(server.unread_request("sk-flood", max_tokens=1000))
        wait_until(lambda: server.status()["waiting"] == 8)
        refused = server.metric("requests_total", outcome="refused")
        batch, modest = (
            pool.submit(server.complete, key=key, max_tokens=1) for key in ("sk-batch", "sk-modest")
        )
        wait_until(lambda: server.metric("requests_total", outcome="refused") == refused + 2)
        wait_until(lambda: server.status()["waiting"] == 8)
        completed = server.metric("requests_total", outcome="completed")
        running[0].close()
        assert modest.result().status_code == 200
        wait_until(lambda: server.status()["waiting"] == 6)
        assert server.metric("requests_total", outcome="completed") == completed + 1 and not batch.done()
        flood.close()
        assert batch.result().status_code == 200
    server.wait_until_idle()


def cached_tokens(server, prompt, *keys):
    answers = [server.complete(prompt, key, max_tokens=1).json() for key in keys]
    return [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]


def test_no_key_gets_a_hit_from_anothers_prompt_unless_they_are_grouped(server):
    keys = ["sk-modest", "sk-flood", "sk-left", "sk-right", "sk-modest"]
    assert cached_tokens(server, list(range(500, 757)), *keys) == [0, 0, 0, 256, 256]


@pytest.mark.parametrize("share", [False, True])
def test_keys_that_are_not_configured_are_kept_apart_too_unless_the_config_shares(share, tmp_path):
    config = f"share_prompt_cache = {str(share).lower()}\nprompt_cache_folder = '{tmp_path}'"
    with Daemon(SMALL, "--replicas", "1", config=config) as server:
        assert cached_tokens(server, list(range(500, 757)), "a", "b", "a") == [0, 256 * share, 256]
