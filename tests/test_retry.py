"""A request whose worker dies before any output."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from daemon import SMALL, Daemon, cpu_ticks, wait_until


def kill_in_prefill(server, spared=None):
    def computing():
        busy = [replica for replica in server.replicas() if replica["state"] == "busy"]
        return next((replica for replica in busy if replica["id"] != spared), None)

    replica = wait_until(computing)
    ticks = cpu_ticks(replica["pid"])
    wait_until(lambda: cpu_ticks(replica["pid"]) > ticks + 5)
    os.kill(replica["pid"], signal.SIGKILL)
    return replica["id"]


@pytest.mark.parametrize("stream", [False, True])
def test_it_is_tried_once_elsewhere_but_not_after_a_second_death(stream):
    with Daemon(SMALL, "--replicas", "2") as server, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.complete, list(range(100, 1100)), max_tokens=2, stream=stream)
        first = kill_in_prefill(server)
        assert answer.result().status_code == 200 and '"finish_reason":"length"' in answer.result().text
        assert stream or answer.result().headers["x-numaserve-replica"] == str(1 - first)
        assert server.metric("retried_requests_total") == 1

        server.wait_until_idle()
        answer = pool.submit(server.complete, list(range(200, 3200)), max_tokens=2, stream=stream)
        kill_in_prefill(server, spared=kill_in_prefill(server))
        assert "two replicas stopped" in answer.result().text
        assert stream or (answer.result().status_code, answer.result().headers["x-should-retry"]) == (
            502,
            "false",
        )
        server.wait_until_idle()
        assert (server.metric("retried_requests_total"), server.metric("replica_restarts_total")) == (2, 3)
