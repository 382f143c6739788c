"""The shipped configs, in the real HAProxy and nginx. Only their addresses are changed."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from proxies import nginx, shipped
from served import fetch, free_port, haproxy, running

from chatting import user
from daemon import SMALL, TINY, Daemon, steady_load, wait_for_more, wait_until


class Host:
    """A daemon that keeps its ports when it is restarted."""

    def __init__(self, stack):
        self.stack, self.address, self.agent = stack, f"127.0.0.1:{free_port()}", free_port()
        self.start()

    def config(self, source):
        return f"agent_listen = '127.0.0.1:{self.agent}'\n[[model]]\nsource = '{source}'\nname = 'chat'\nreplicas = 1\nthreads = 1"

    def start(self):
        self.daemon = self.stack.enter_context(Daemon("--listen", self.address, config=self.config(TINY)))

    def completed(self):
        return self.daemon.metric("requests_total", outcome="completed")


@contextlib.contextmanager
def balanced(folder):
    with contextlib.ExitStack() as stack:
        hosts, address = [Host(stack), Host(stack)], f"127.0.0.1:{free_port()}"
        lines = {
            f"192.0.2.{number}:8080 agent-port 8081": f"{host.address} agent-port {host.agent}"
            for number, host in enumerate(hosts, 1)
        }
        (file := folder / "haproxy.cfg").write_text(
            shipped("haproxy/haproxy.cfg", {":8000": address, **lines})
        )
        stack.enter_context(
            running(["/usr/sbin/haproxy", "-f", file], lambda: fetch(f"http://{address}/ready"))
        )
        yield hosts, openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)


def test_no_request_fails_while_both_hosts_restart_and_then_take_another_model(tmp_path):
    def ask(client):
        """Half of the clients stream, and half keep to one conversation."""
        topic = f"{client}" if client % 2 else f"{time.monotonic()}"
        answer = api.chat.completions.create(
            model="chat", messages=user(topic), max_tokens=8, stream=client < 2
        )
        return (list(answer)[-1] if client < 2 else answer).choices[0].finish_reason

    def wait_for_traffic(host):
        before = host.completed()
        wait_until(lambda: host.completed() > before + 3)

    with balanced(tmp_path) as (hosts, api), steady_load(ask, 4) as endings:
        for host in hosts:
            wait_for_traffic(host)
            host.daemon.terminate()
            assert host.daemon.process.wait(60) == 0
            wait_for_more(endings)
            host.start()
            wait_for_traffic(host)
        for host in hosts:
            assert "1 replica replaced" in host.daemon.reload(host.config(SMALL)).stdout
            wait_for_traffic(host)
            assert host.daemon.replicas()[0]["source"] == SMALL
    print(f"{len(endings)} requests")
    assert set(endings) <= {"stop", "length"} and len(endings) > 50


def test_conversations_spread_over_the_hosts_and_each_sticks_to_its_own(tmp_path):
    with balanced(tmp_path) as (hosts, api):

        def host_of(messages):
            before = hosts[1].completed()
            api.chat.completions.create(model="chat", messages=messages, max_tokens=1)
            return hosts[1].completed() - before

        system, reply = (
            [{"role": "system", "content": "Be brief."}],
            [{"role": "assistant", "content": "Yes"}],
        )
        openings = [
            user("a"),
            user([{"type": "text", "text": "b"}]),
            system + user("c"),
            system + user([{"type": "text", "text": "d"}]),
            system + reply + user("e"),
            system + reply + user("f"),
        ]
        homes = [
            {host_of(opening + (reply + user("And?")) * turn) for turn in range(4)} for opening in openings
        ]
        assert all(len(home) == 1 for home in homes) and homes[-1] != homes[-2]


def test_a_client_that_hangs_up_on_haproxy_cancels_its_request(tmp_path):
    with balanced(tmp_path) as (hosts, api):
        workers = [host.daemon.replicas()[0]["pid"] for host in hosts]
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        with pytest.raises(openai.APITimeoutError):
            api.completions.create(model="chat", prompt="1 2 3", timeout=1)
        wait_until(
            lambda: sum(host.daemon.metric("requests_total", outcome="cancelled") for host in hosts) == 1, 15
        )


def test_a_stream_arrives_piece_by_piece_through_nginx(tmp_path):
    token_by_token = "[[model]]\nspeculation = 'off'"
    with (
        Daemon(SMALL, "--replicas", "1", config=token_by_token) as server,
        nginx(server.address, tmp_path) as address,
    ):
        body = {"prompt": "1 2 3", "stream": True, "ignore_eos": True, "user": "a" * 2_000_000}
        page = {"origin": f"http://{address}"}
        with httpx.stream(
            "POST", f"http://{address}/v1/completions", json=body, headers=page, trust_env=False
        ) as answer:
            events = [piece.count(b"data:") for _, piece in zip(range(20), answer.iter_raw(), strict=False)]
            assert len(events) == 20 and 20 <= sum(events) <= 60
        server.wait_until_idle()
        assert server.metric("cancelled_requests_total", reason="left_running") == 1


def test_streams_outlast_a_proxys_idle_timeout_while_they_wait_and_prefill_and_a_wait_has_a_limit():
    def through_proxy(**fields):
        body = {"prompt": "1", "max_tokens": 1, **fields}
        return pool.submit(httpx.post, f"{proxy}/v1/completions", json=body, timeout=300, trust_env=False)

    def lines(answer):
        return [line for line in answer.result().text.splitlines() if line]

    with (
        Daemon(SMALL, "--replicas", "1", config="max_wait_seconds = 22\nstall_seconds = 600") as server,
        haproxy([server.url], idle_seconds=19) as proxy,
        ThreadPoolExecutor(4) as pool,
    ):
        pid = server.replicas()[0]["pid"]
        in_prefill = through_proxy(prompt=list(range(100, 3100)), stream=True)
        wait_until(lambda: server.states() == ["busy"])
        streamed, silent, direct = through_proxy(stream=True), through_proxy(), pool.submit(server.complete)
        wait_until(lambda: server.status()["waiting"] == 3)
        os.kill(pid, signal.SIGSTOP)
        assert silent.result().status_code == 504, "the proxy's timeout is real"
        assert (direct.result().status_code, direct.result().json()["error"]["code"]) == (
            429,
            "queue_timeout",
        )
        assert "queue_timeout" in lines(streamed)[-1]
        os.kill(pid, signal.SIGCONT)
        assert lines(in_prefill)[0].startswith(":") and lines(in_prefill)[-1] == "data: [DONE]"
