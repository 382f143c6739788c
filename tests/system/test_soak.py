"""The daemon under a great many failures, and a great many clients."""

import contextlib
import json
import os
import random
import re
import resource
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from daemon import SMALL, TINY, Daemon, is_running, peak_bytes, steady_load, wait_until


def outcome_of_request(server, stream):
    response = server.complete(max_tokens=30, ignore_eos=True, stream=stream)
    if stream and response.status_code == 200:
        last = re.findall(r"^data: (.*)", response.text, re.MULTILINE)[-1]
        return "answered" if last == "[DONE]" else json.loads(last)["error"]["code"]
    body = response.json()
    assert "error" in body or body["usage"]["completion_tokens"] == 30
    return body["error"]["code"] if "error" in body else "answered"


def strike_under_load(seed, strikes):
    """Kills or stops a worker that many times, each time after it has answered. Gives how the requests ended."""
    rng, struck, decoded = random.Random(seed), set(), {}

    def targets():
        return [
            replica
            for replica in server.replicas()
            if replica["state"] in ("idle", "busy") and replica["pid"] not in struck
        ]

    def tokens_of(replica):
        return server.metric("replica_decode_tokens_total", replica=str(replica["id"]))

    with Daemon(TINY, "--replicas", "2", config="stall_seconds = 1") as server:
        server.http.timeout = 60
        with steady_load(lambda client: outcome_of_request(server, stream=client % 2 == 1), 3) as outcomes:
            for _ in range(strikes):
                replica = rng.choice(wait_until(targets))
                wait_until(lambda replica=replica: tokens_of(replica) > decoded.get(replica["id"], 0))
                with contextlib.suppress(ProcessLookupError):  # a noisy host may have stalled it first
                    os.kill(replica["pid"], rng.choice([signal.SIGKILL, signal.SIGSTOP]))
                struck.add(replica["pid"])
                decoded[replica["id"]] = tokens_of(replica) + 60
        wait_until(lambda: len(targets()) == 2)
        server.wait_until_idle()
        assert not any(map(is_running, struck)) and server.metric("replica_restarts_total") >= strikes
        assert server.metric("requests_running") == 0 and outcome_of_request(server, False) == "answered"
    return outcomes


def test_a_hundred_kills_and_stops_under_load_hang_nothing():
    # Most of the time goes in waiting for a stall to be noticed, so several daemons share the strikes.
    with ThreadPoolExecutor(4) as pool:
        outcomes = sum(map(Counter, pool.map(strike_under_load, range(4), [25] * 4)), Counter())
    print(outcomes)
    assert {"answered", "replica_failed"} <= outcomes.keys() <= {"answered", "replica_failed", "not_ready"}


def test_five_thousand_waiting_streams_take_under_150_mb_and_health_still_answers():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    arguments = [SMALL, "--replicas", "1", "--queue", "5000"]
    slowly = "[[model]]\nthreads = 1\nspeculation = 'off'"
    with Daemon(*arguments, config=slowly) as server, contextlib.ExitStack() as streams:
        streams.enter_context(server.endless_stream())
        for number in range(5000):
            prompt = f"{number} " + "Tell me about the weather. " * 20
            last = streams.enter_context(server.unread_request(prompt=prompt, stream=True, max_tokens=8))
        wait_until(lambda: server.status()["waiting"] == 5000)
        assert server.complete().json()["error"]["code"] == "queue_full"
        assert last.recv(100).startswith(b"HTTP/1.1 200"), "by now, every stream has opened"
        assert server.http.get("/health", timeout=5).status_code == 200
        print(f"peak {peak_bytes(server.process.pid) / 1e6:.0f} MB")
        assert server.status()["waiting"] == 5000 and peak_bytes(server.process.pid) < 150e6
