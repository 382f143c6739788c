"""An idle replica helps a busy one, and nothing that happens to it changes the answer."""

import os
import random
import re
import resource
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from daemon import SMALL, STAND_INS, TINY_MODELS, Daemon, cpu_ticks, reported, wait_until


def serving(model, *settings):
    table = ["[[model]]", "replicas = 2", "context = 512", "prompt_cache_mib = 0", *settings]
    return Daemon(model, config="\n".join(table))


def answer(server, tokens=200, key="none"):
    """Each key has its own cache, so with a new one the whole prompt is computed."""
    prompt = random.Random(0).choices(range(10, 250), k=tokens)
    reply = server.complete(prompt, key=key, max_tokens=24, ignore_eos=True, logprobs=5)
    return reply.raise_for_status().json()["choices"][0]["logprobs"]


def lender_seconds(server):
    tasks = [task for one in server.replicas() for task in Path(f"/proc/{one['pid']}/task").iterdir()]
    lenders = [task for task in tasks if (task / "comm").read_text() == "lender\n"]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in lenders) / 1e9


def owner_and_lender(server):
    replicas = sorted(server.replicas(), key=lambda replica: replica["state"])
    return replicas if [replica["state"] for replica in replicas] == ["busy", "idle"] else None


@pytest.mark.parametrize(
    ("model", "cache"),
    [
        (STAND_INS / "qwen3.5-35b-a3b.gguf", "f16"),
        (STAND_INS / "qwen3-30b-a3b.gguf", "q8_0"),
        (STAND_INS / "gpt-oss-20b.gguf", "f16"),
        (TINY_MODELS / "gemma2.gguf", "f16"),
    ],
    ids=["hybrid", "quantized cache", "biases and sinks", "soft cap"],
)
def test_the_answer_is_the_same_to_the_bit(model, cache):
    with serving(model, f"kv_cache = '{cache}'", "lend = false") as alone:
        expected = answer(alone)
        assert lender_seconds(alone) == 0
    with serving(model, f"kv_cache = '{cache}'") as server:
        for key in "abc":
            assert answer(server, key=key) == expected
        # A lender that wakes once and computes nothing spins for 3 ms.
        assert lender_seconds(server) > (0.05 if model.parent == STAND_INS else 0.003)


def test_a_lender_may_stop_leave_or_die_at_any_moment():
    with serving(SMALL, "lend = false") as alone:
        expected = answer(alone, 100)
    rng, done = random.Random(1), Counter()
    with serving(SMALL) as server, ThreadPoolExecutor(1) as client:
        while done.total() < 1000 or done["killed"] < 3:
            asked = client.submit(answer, server, 100, f"round{done.total()}")
            replicas = wait_until(lambda asked=asked: owner_and_lender(server) or asked.done())
            while not asked.done():
                pid = replicas[1]["pid"]
                time.sleep(rng.uniform(0, 0.004))
                [kind] = rng.choices(["paused", "frozen", "own request", "killed"], [90, 4, 5, 1])
                if kind == "killed" and done[kind] == 3:
                    continue
                done[kind] += 1
                if kind == "own request":
                    server.complete("Hi", max_tokens=1).raise_for_status()
                elif kind == "killed":
                    os.kill(pid, signal.SIGKILL)
                    asked.result()
                    wait_until(lambda pid=pid: pid not in [one["pid"] for one in server.replicas()])
                else:
                    os.kill(pid, signal.SIGSTOP)
                    time.sleep(0.06 if kind == "frozen" else rng.uniform(0, 0.002))
                    os.kill(pid, signal.SIGCONT)
            assert asked.result() == expected, done
            server.wait_until_idle()
        assert lender_seconds(server) > 0.1


def test_status_shows_who_helps_whom_and_an_owners_death_leaves_no_lender_spinning():
    with Daemon(SMALL, "--replicas", "2", "--context", "8192") as server, server.unread_request():
        owner, lender = wait_until(lambda: owner_and_lender(server))
        wait_until(lambda: server.replicas()[lender["id"]]["lending_to"] == owner["id"])
        assert server.states()[lender["id"]] == "idle" and server.metric("replica_lending") == 1

        os.kill(owner["pid"], signal.SIGKILL)
        wait_until(lambda: server.replicas()[lender["id"]]["lending_to"] is None)

        def is_resting():
            before = cpu_ticks(lender["pid"])
            time.sleep(0.3)
            return cpu_ticks(lender["pid"]) == before

        wait_until(is_resting, 10)


def test_a_replica_that_cannot_make_its_mailbox_serves_all_the_same():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)

    with Daemon(TINY_MODELS / "llama.gguf", "--replicas", "2", preexec_fn=limit) as server:
        assert server.complete(max_tokens=2).status_code == 200 and "cannot lend its cores" in server.log()


def test_a_dead_lenders_memory_is_freed_while_its_owner_is_idle():
    def mailboxes(pid):
        return set(re.findall(r"(\d+) +/memfd:numaserve-mailbox", Path(f"/proc/{pid}/maps").read_text()))

    with serving(TINY_MODELS / "llama.gguf") as server:
        first, second = (one["pid"] for one in server.replicas())
        owner = wait_until(
            lambda: answer(server) and [pid for pid in (first, second) if len(mailboxes(pid)) == 2]
        )[0]
        lender = first + second - owner
        shared = mailboxes(owner) & mailboxes(lender)
        os.kill(lender, signal.SIGKILL)
        wait_until(lambda: not shared <= mailboxes(owner), 10)


def test_the_plan_counts_the_mailbox_and_the_proof_sees_it(tmp_path):
    def planned(lend):
        (config := tmp_path / "numaserve.toml").write_text(f"[[model]]\nthreads = 1\nlend = {lend}")
        return reported("plan", SMALL, "--replicas", "2", "--config", config)["replicas"][0]

    lending, alone = planned("true"), planned("false")
    added = lending["memory"]["compute_bytes"] - alone["memory"]["compute_bytes"]
    assert added == lending["mailbox_bytes"] == (70 << 20) + alone["memory"]["state_bytes"]

    config = "placement_check_seconds = 1\n[[model]]\nreplicas = 2\ncontext = 512"
    with Daemon(SMALL, config=config) as server:
        keys = iter(range(100))

        def has_a_cache_copy():
            answer(server, key=str(next(keys)))
            return max(one["mailbox_bytes"] for one in server.replicas()) > 4 << 20

        wait_until(has_a_cache_copy)
        assert [one["placement_problems"] for one in server.replicas()] == [[], []]
