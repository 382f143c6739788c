"""More models than nodes: they take turns at the cores and in memory, and change while the daemon runs."""

import contextlib
import json
import os
import random
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest

from chatting import refusal, user
from daemon import (
    BAD_INPUT,
    SMALL,
    TINY,
    TINY_MODELS,
    Daemon,
    assert_refused,
    cpu_ticks,
    is_running,
    pulled,
    reported,
    run,
    steady_load,
    wait_for_more,
    wait_until,
)

NAMES = ["llama", "qwen3", "qwen35moe", "gemma3", "phi3"]
KEYS = "".join(f"[[key]]\nname = '{name}'\nsecret = '{name}'\n" for name in ("ann", "bob", "cyd"))


@pytest.fixture(scope="module", autouse=True)
def on_one_node():
    """The daemons inherit these CPUs, so that they have one node on any machine."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, reported("plan")["nodes"][0]["cpus"])
    yield
    os.sched_setaffinity(0, allowed)


def table(name, *settings, source=None):
    return "\n".join(
        [
            "[[model]]",
            f"source = '{source or TINY_MODELS / f'{name}.gguf'}'",
            f"name = '{name}'",
            *settings,
            "",
        ]
    )


@pytest.fixture(scope="module")
def two_fit():
    """A setting with which a model is planned to take two fifths of the memory, though it touches little."""
    [replica] = reported("plan", TINY, "--replicas", "1", "--prompt-cache-mib", "0")["replicas"]
    low, high = 0, 1 << 24
    while high - low > high // 50:
        middle = (low + high) // 2
        plan = run("plan", TINY, "--replicas", "1", "--prompt-cache-mib", str(middle), "--json")
        fits = plan.returncode == 0 and json.loads(plan.stdout)["replicas"][0]["nodes"] == replica["nodes"]
        low, high = (middle, high) if fits else (low, middle)
    return f"prompt_cache_mib = {low * 2 // 5 - 300}"


def loaded(server):
    return sorted(replica["model"] for replica in server.replicas() if replica["state"] in ("idle", "busy"))


def workers_with_weights(server):
    """Counted from outside, and only those that were all alive at one moment."""
    pids = []
    for children in Path(f"/proc/{server.process.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for pid in children.read_text().split():
                if '"is_reader":false' in Path(f"/proc/{pid}/cmdline").read_text():
                    pids.append(int(pid))
    return [pid for pid in pids if is_running(pid)]


def test_five_models_with_room_for_two_lose_no_request_through_kills_and_reloads(two_fit):
    def config(names):
        return "".join(table(name, two_fit) for name in names) + KEYS

    def ask(client):
        key, name = ["ann", "bob", "cyd"][client % 3], rngs[client].choice(NAMES)
        response = server.complete(key=key, model=name, max_tokens=8, ignore_eos=True)
        if response.status_code == 502:
            return key, name, "killed"
        assert response.status_code == 200, response.text
        assert response.json()["model"] == name
        return key, name, response.json()["choices"][0]["text"]

    def look(_):
        computing = [state for state in server.states() if state in ("busy", "stopping")]
        return len(workers_with_weights(server)), len(computing)

    rngs, kills = [random.Random(seed) for seed in range(7)], 0
    with Daemon(config=config(NAMES)) as server:
        assert loaded(server) == sorted(NAMES[:2]) and server.http.get("/ready").status_code == 200
        with steady_load(ask, 6) as answers, steady_load(look, 1) as looks:
            for names in ([*NAMES, "olmo2"], NAMES, NAMES[::-1]):
                for _ in range(2):
                    wait_for_more(answers, 25)
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(
                            rngs[6].choice(wait_until(lambda: workers_with_weights(server))), signal.SIGKILL
                        )
                    kills += 1
                assert server.reload(config(names)).returncode == 0
            wait_for_more(answers, 25)
        loads = server.log().count(" is ready")
    texts = {(name, text) for _, name, text in answers if text != "killed"}
    print(len(answers), "answers,", loads, "loads,", Counter(key for key, *_ in answers))
    assert sorted(name for name, _ in texts) == sorted(NAMES), "each model gives its own answer every time"
    assert sum(text == "killed" for *_, text in answers) <= kills
    assert len({(key, name) for key, name, _ in answers}) == 15 and loads < len(answers) / 2
    assert [max(counts) for counts in zip(*looks, strict=True)] == [2, 1]


def test_a_model_that_is_not_loaded_checks_and_counts_and_a_bad_request_evicts_nothing(two_fit):
    with Daemon(config="".join(table(name, two_fit, "context = 512") for name in NAMES[:3])) as server:
        last, before = NAMES[2], workers_with_weights(server)
        assert refusal(server, model=last, messages=user("a " * 600))["code"] == "context_length_exceeded"
        counted = server.http.post(
            "/v1/messages/count_tokens", json={"model": last, "messages": user("Hi")}
        ).json()
        listed = server.http.get("/v1/models").json()["data"]
        assert [(model["loaded"], model["context_length"]) for model in listed] == [
            (True, 512),
            (True, 512),
            (False, 512),
        ]
        assert [model["name"] for model in server.http.get("/api/ps").json()["models"]] == NAMES[:2]
        assert workers_with_weights(server) == before

        server.complete(model=NAMES[0], max_tokens=1)
        assert (
            server.chat(user("Hi"), model=last, max_tokens=1)["usage"]["prompt_tokens"]
            == counted["input_tokens"]
        )
        assert loaded(server) == [NAMES[0], last], "the one that was idle longest has left"
        replica = server.replicas()[2]
        assert (
            replica["cpus_bound"]
            and replica["prefill_threads"] == reported("plan")["replicas"][0]["prefill_threads"]
        )


def test_a_kept_model_stays_and_an_idle_one_leaves(two_fit):
    config = (
        table("llama", two_fit, "keep_loaded = true")
        + table("qwen3", two_fit, "idle_seconds = 1")
        + table("phi3", two_fit)
    )
    with Daemon(config=config) as server:
        kept = server.replicas()[0]["pid"]
        for name in ("phi3", "qwen3"):
            assert server.complete(model=name, max_tokens=1).status_code == 200
        wait_until(lambda: loaded(server) == ["llama"] and workers_with_weights(server) == [kept])
        assert server.http.get("/ready").status_code == 200


def test_a_model_that_fails_to_load_fails_only_its_own_requests():
    with Daemon(
        config=table("llama") + table("broken", "runtime = '/bin/false'", source=TINY), wait=False
    ) as server:
        wait_until(lambda: server.http.get("/ready").status_code == 200)
        assert server.complete(model="broken").json()["error"]["code"] == "load_failed"
        assert server.complete(model="llama", max_tokens=1).status_code == 200
        assert server.http.get("/ready").status_code == 200 and "`runtime` /bin/false" in server.log()


def test_a_reload_adds_and_removes_models_and_changes_replicas_and_a_removed_one_answers_first():
    def reload(config):
        result = server.reload(config)
        assert result.returncode == 0, result.stderr
        server.wait_until_idle()
        return result.stdout.strip(), [(replica["id"], replica["model"]) for replica in server.replicas()]

    small = table("small", "prompt_cache_mib = 64", "context = 512", source=SMALL)
    with Daemon(config=small) as server:
        pid = server.replicas()[0]["pid"]
        assert reload(table("llama") + small) == (
            "Reloaded; 0 replicas replaced; added: llama",
            [(0, "llama"), (1, "small")],
        )
        assert server.replicas()[1]["pid"] == pid
        streams = [iter(server.endless_stream(max_tokens=40)) for _ in range(2)]
        assert reload(table("llama", "replicas = 2")) == (
            "Reloaded; 2 replicas replaced; removed: small",
            [(0, "llama"), (1, "llama")],
        )
        assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 2
        assert server.complete(model="small").status_code == 404
        assert reload(table("llama", "replicas = 1"))[1] == [(0, "llama")]


def test_a_reload_that_cannot_add_a_model_leaves_all_as_it_was(tmp_path):
    (broken := tmp_path / "broken.jinja").write_text("{% for message in messages %}")
    with Daemon(config=table("llama") + table("qwen3")) as server:
        before = server.replicas()
        failed = server.reload(
            table("llama") + table("phi3") + table("olmo2", f"chat_template_file = '{broken}'")
        )
        assert_refused(failed, BAD_INPUT, "`chat_template_file` cannot be read")
        assert [(one["model"], one["pid"]) for one in server.replicas()] == [
            (one["model"], one["pid"]) for one in before
        ]
        assert [server.complete(model=name, max_tokens=1).status_code for name in ("qwen3", "phi3")] == [
            200,
            404,
        ]


def test_a_reload_that_breaks_a_loaded_model_is_rolled_back():
    with Daemon(config=table("llama") + table("qwen3")) as server:
        failed = server.reload(table("llama") + table("qwen3", "runtime = '/bin/false'"))
        assert failed.returncode != 0 and "/bin/false" in failed.stderr
        assert server.complete(model="qwen3", max_tokens=1).status_code == 200


def test_a_folder_is_served_by_its_files_names_and_what_is_no_model_is_left_out(tmp_path):
    (folder := tmp_path / "models" / "more").mkdir(parents=True)
    for source, name in [
        ("llama.gguf", "Alpha.GGUF"),
        ("qwen3.gguf", "more/beta.gguf"),
        ("phi3.gguf", "more/alpha.gguf"),
        ("olmo2.gguf", "tuned.gguf"),
        ("heads/llama-adapter.gguf", "adapter.gguf"),
        ("heads/projector.gguf", "more/mmproj-beta.gguf"),
    ]:
        shutil.copy(TINY_MODELS / source, folder.parent / name)
    (folder.parent / "half.gguf").write_bytes(TINY.read_bytes()[:9000])
    config = "models_folder = '~/models'\n" + table("first", "context = 256", source="~/models/tuned.gguf")
    with Daemon(config=config, environment={"HOME": str(tmp_path)}) as server:
        assert [model.id for model in server.client.models.list()] == [
            "first",
            "Alpha.GGUF",
            "more/alpha.gguf",
            "beta",
        ]
        assert server.complete(model="beta", max_tokens=1).status_code == 200
        assert "`half` is not served" in server.log() and "`adapter` is not served" in server.log()
        planned = run("plan", "--config", server.config, env={**os.environ, "HOME": str(tmp_path)})
        assert planned.returncode == 0 and "`half` is not served" in planned.stderr
        (folder / "beta.gguf").rename(folder / "gamma.gguf")
        assert server.reload(config).stdout.strip().endswith("added: gamma; removed: beta")


def test_a_stored_model_is_listed_with_its_use_and_is_not_removed_while_it_is_served(tmp_path):
    (imports := tmp_path / "numaserve/imports/v1").mkdir(parents=True)
    file, environment = (
        Path(shutil.copy(pulled(SMALL), imports)),
        {**os.environ, "XDG_CACHE_HOME": str(tmp_path)},
    )

    def uses():
        return [
            (model["name"], model["use"]) for model in reported("models", "list", env=environment)["models"]
        ]

    with Daemon(config=table("small", "idle_seconds = 1", source=file), wait=False) as server:
        with steady_load(lambda _: server.complete(max_tokens=1), 1):
            wait_until(lambda: uses() == [(SMALL, "loaded")])
        wait_until(lambda: uses() == [(SMALL, "served")])
        assert_refused(run("models", "remove", SMALL, env=environment), BAD_INPUT, "a running daemon uses")
    wait_until(lambda: uses() == [(SMALL, None)])
    assert "Q8_0" in run("models", "list", env=environment).stdout
    assert run("models", "remove", SMALL, env=environment).stdout.startswith("Freed 13") and not file.exists()


def test_the_status_command_shows_each_request_with_its_key_and_its_prefill():
    config = table("small", "batch_tokens = 64", "context = 8192", source=SMALL) + table("llama") + KEYS
    with Daemon(config=config) as server, server.unread_request(key="ann", prompt=[100] * 8000):
        [running] = wait_until(
            lambda: [one for one in server.status()["requests"] if one["prefilled_tokens"]]
        )
        assert running["key"] is None and running["prefilled_tokens"] < running["prompt_tokens"] == 8000
        other = server.replicas()[1]["pid"]
        with server.unread_request(key="bob", model="llama"):
            wait_until(lambda: server.status()["waiting"])
            ticks, lines = cpu_ticks(other), run("status", "--listen", server.address).stdout.splitlines()
            assert [line.split()[:3] for line in lines[-3:-1]] == [
                ["ann", "small", "running"],
                ["bob", "llama", "waiting"],
            ]
            assert cpu_ticks(other) - ticks <= 1
