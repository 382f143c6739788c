"""Requests at the limits cost no worker, little memory, and no other client a long wait.

Run with `-s` for each one's time, its peak of memory, and the longest that another client waited.
"""

import json
import os
import shutil
import time
from contextlib import contextmanager

import gguf
import pytest

from chatting import TEMPLATES, WEATHER, user
from daemon import SMALL, TINY, Daemon, cap_memory, cpu_ticks, peak_bytes, pulled, steady_load, wait_for_more

MIB = 1 << 20


@pytest.fixture
def serving(tmp_path):
    """Serves a copy of a model that claims the context of a large one."""

    def serve(model, context, *settings):
        copy = shutil.copy(model, tmp_path / "llama.gguf")
        gguf.GGUFReader(copy, "r+").fields["llama.context_length"].parts[-1][0] = context
        table = ["[[model]]", "replicas = 1", f"context = {context}", "kv_cache = 'q4_0'", *settings]
        return Daemon(copy, config="\n".join(["stall_seconds = 4", *table]))

    return serve


@contextmanager
def beside_another_client(server, ask, most_mib):
    """The other client has the same key, which is the harder case."""

    def timed(_):
        started = time.monotonic()
        ask().raise_for_status()
        return time.monotonic() - started

    pids = [server.process.pid, server.replicas()[0]["pid"]]
    with steady_load(timed, 1) as waits:
        wait_for_more(waits, 2)
        cap_memory(pids[0], most_mib)
        before, started = list(map(peak_bytes, pids)), time.monotonic()
        yield waits
    seconds, grown = (
        time.monotonic() - started,
        [(peak_bytes(pid) - held) // MIB for pid, held in zip(pids, before, strict=True)],
    )
    print(
        f"\n{seconds:.1f} s; router +{grown[0]} MiB, worker +{grown[1]} MiB; {len(waits)} others, the slowest {max(waits):.2f} s"
    )
    assert sum(grown) < most_mib and server.metric("replica_restarts_total") == 0


def chat_of(count):
    return [{"role": ["user", "assistant"][number % 2], "content": "Hi"} for number in range(count)]


def tool_rounds(count):
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
    one = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    return user("Hi") + one * count


def count_tokens(server, text="Hi"):
    return server.http.post("/v1/messages/count_tokens", json={"model": "llama", "messages": user(text)})


@pytest.mark.parametrize(
    ("template", "messages", "must_be_read"),
    [
        ("google-gemma-4-31B-it", chat_of(401), True),
        ("google-gemma-4-31B-it", chat_of(9999), False),
        ("openai-gpt-oss-120b", tool_rounds(200), True),
        ("openai-gpt-oss-120b", tool_rounds(2000), False),
    ],
    ids=["gemma 401", "gemma 9999", "gpt-oss 200", "gpt-oss 2000"],
)
def test_a_template_with_inner_loops(serving, template, messages, must_be_read):
    with serving(TINY, 1 << 19, f"chat_template_file = '{TEMPLATES / template}.jinja'") as server:
        with beside_another_client(server, lambda: server.complete("Hi", max_tokens=1), 300) as others:
            before = len(others)
            # Once it has been read, it is refused for its log-probabilities, which spares computing it.
            body = {"messages": messages, "tools": [WEATHER], "logprobs": True, "n": 16, "max_tokens": 60_000}
            message = server.http.post("/v1/chat/completions", json=body, timeout=60).json()["error"][
                "message"
            ]
        was_read = "`logprobs`" in message
        assert was_read or not must_be_read and "to render the messages" in message, message
        assert was_read or len(others) - before > 10, "others were served meanwhile"


@pytest.mark.parametrize("mib", [7.5, 15.5, 75])
def test_a_prompt_far_past_the_context(serving, mib):
    with serving(pulled(SMALL), 1 << 18) as server:
        pid = server.replicas()[0]["pid"]
        with beside_another_client(server, lambda: count_tokens(server), 30 + 24 * min(int(mib), 16)):
            ticks, body = cpu_ticks(pid), json.dumps({"messages": user("many a word " * int(mib * MIB / 12))})
            response = server.http.post("/v1/chat/completions", content=body)
        assert response.status_code == (413 if mib > 16 else 400) and cpu_ticks(pid) - ticks < 500


def test_many_log_probabilities(serving):
    tokens = int(os.environ.get("LOGPROB_TOKENS", "3000"))
    with (
        serving(TINY, tokens + 100) as server,
        beside_another_client(server, lambda: server.http.get("/health"), 30 + tokens // 200),
    ):
        body = {
            "messages": user("Hi"),
            "logprobs": True,
            "top_logprobs": 20,
            "n": 10,
            "max_tokens": tokens,
            "ignore_eos": True,
        }
        with server.http.stream("POST", "/v1/chat/completions", json=body, timeout=3600) as response:
            size = sum(map(len, response.raise_for_status().iter_raw()))
        assert size > 10 * tokens * 21 * 40
