"""A reload applies all of a config or none of it, and costs no request."""

import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatting import user
from daemon import (
    BAD_INPUT,
    SMALL,
    TINY,
    TINY_MODELS,
    Daemon,
    assert_refused,
    run,
    steady_load,
    wait_for_more,
    wait_until,
)

OLD, NEW = (f"[[key]]\nname = '{name}'\nsecret = '{name}'\n" for name in ["old", "new"])


def model(source, *settings, replicas=2):
    return "\n".join(["[[model]]", f"source = '{source}'", f"replicas = {replicas}", *settings, ""])


def pids(server):
    return [replica["pid"] for replica in server.replicas()]


def test_keys_and_limits_change_at_once_and_no_worker_restarts():
    one = model(SMALL, replicas=1)
    with Daemon(config=one + OLD) as server, server.unread_request(key="old"):
        wait_until(lambda: server.states() == ["busy"])
        before = pids(server)
        assert (
            server.reload("queue = 0\n" + one + "aliases = ['other']\n" + NEW).stdout
            == "Reloaded; 0 replicas replaced; revoked: old\n"
        )
        assert server.complete(key="old").status_code == 401
        assert server.complete(key="new", model="other").json()["error"]["code"] == "queue_full"
        assert (pids(server), server.states()) == (before, ["busy"])


def test_a_stream_completes_through_hangups_with_a_broken_and_a_valid_file():
    with Daemon(config=model(SMALL, replicas=1)) as server:
        stream = iter(server.endless_stream(max_tokens=300))
        next(stream)
        for config, outcome in [
            ("queu = 1", "failed"),
            (model(SMALL, "context = 600", replicas=1), "applied"),
        ]:
            assert server.states() == ["busy"]
            server.config.write_text(config)
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda outcome=outcome: server.metric("reloads_total", outcome=outcome) == 1)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.replicas()[0]["context"] == 600 and "unknown key `queu`" in server.log()


def test_a_file_that_cannot_be_applied_changes_nothing_and_the_command_says_why(tmp_path):
    (broken := tmp_path / "broken.jinja").write_text("{% for message in messages %}")
    with Daemon(config=model(TINY) + OLD) as server:
        before = pids(server)
        for config, cause in [
            ("queu = 1", ":1: unknown key `queu`"),
            (model(tmp_path / "absent.gguf"), "absent.gguf"),
            (model(TINY, "cpus = [4000]"), "4000"),
            ("log_format = 'json'\n" + model(TINY), "cannot change `log_format`"),
        ]:
            assert_refused(server.reload(config + "\n" + OLD + NEW), BAD_INPUT, "not reloaded", cause)
            assert pids(server) == before
        with steady_load(lambda _: server.complete(key="old", max_tokens=2).status_code, 1) as statuses:
            failed = server.reload(model(TINY, f"chat_template_file = '{broken}'") + OLD + NEW)
            assert_refused(failed, BAD_INPUT, "`chat_template_file` cannot be read")
        server.wait_until_idle()
        assert pids(server)[0] != before[0] and pids(server)[1] == before[1], "only the first was tried"
        assert set(statuses) == {200} and server.complete(key="new").status_code == 401


def statuses_of(server, *keys):
    return [server.complete(key=key, max_tokens=1).status_code for key in keys]


def test_a_removed_key_is_revoked_whatever_else_fails_and_with_none_left_everyone_is_refused(tmp_path):
    with Daemon(config=model(TINY, replicas=1) + OLD + NEW) as server:
        failed = server.reload(model(tmp_path / "absent.gguf", replicas=1) + NEW)
        assert_refused(failed, BAD_INPUT, "absent.gguf", "revoked all the same: old")
        assert statuses_of(server, "old", "new") == [401, 200]
        assert_refused(
            server.reload("queu = 1"), BAD_INPUT, "revoked all the same: new", "everyone is refused"
        )
        assert statuses_of(server, "old", "new", "any") == [401] * 3
        assert server.reload(model(TINY, replicas=1)).returncode == 0
        assert statuses_of(server, "any") == [200]


def test_a_key_is_revoked_while_another_reload_waits_for_the_hub():
    with socket.create_server(("127.0.0.1", 0)) as hub:
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        with Daemon(config=model(TINY, replicas=1) + OLD + NEW, environment=environment) as server:
            server.config.write_text(model("org/slow", replicas=1) + OLD + NEW)
            server.process.send_signal(signal.SIGHUP)
            with hub.accept()[0]:
                server.config.write_text(model(TINY, replicas=1) + NEW)
                server.process.send_signal(signal.SIGHUP)
                wait_until(lambda: statuses_of(server, "old", "new") == [401, 200], 30)
            hub.close()
            wait_until(lambda: server.metric("reloads_total") == 2)
            assert statuses_of(server, "old", "new") == [401, 200]


@pytest.mark.parametrize("is_in_place", [False, True])
def test_replicas_never_differ_after_their_file_changes_and_one_restarts(tmp_path, is_in_place):
    def answers():
        seen = []

        def have_both_answered():
            with ThreadPoolExecutor(4) as pool:
                seen.extend(pool.map(lambda _: server.complete(max_tokens=4, logprobs=0), range(8)))
            return len({one.headers["x-numaserve-replica"] for one in seen}) == 2

        wait_until(have_both_answered)
        return {str(one.json()["choices"][0]["logprobs"]["tokens"]) for one in seen}

    shutil.copy(TINY, file := tmp_path / "model.gguf")
    with Daemon(config=model(file)) as server:
        before, (killed, sibling) = answers(), pids(server)
        if not is_in_place:
            file.unlink()
        shutil.copy(TINY_MODELS / "qwen3.gguf", file)
        os.kill(killed, signal.SIGKILL)
        wait_until(lambda: killed not in pids(server) and (not is_in_place or "loaded anew" in server.log()))
        server.wait_until_idle()
        after = answers()
        assert len(after) == 1 and (after != before) == is_in_place == (sibling not in pids(server))


def test_a_request_that_gives_no_limit_gets_its_models():
    with Daemon(config=model(TINY, "max_tokens = 7", replicas=1)) as server:
        for asked, expected in [(None, 7), (9, 9)]:
            answer = server.complete(max_tokens=asked, ignore_eos=True).json()
            assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (
                expected,
                "length",
            )


def test_a_new_model_comes_in_one_replica_at_a_time_and_each_reads_prompts_with_its_own_tokens():
    def ask(_):
        answer = server.chat(user("Which extraordinary continent?"), model="chat", max_tokens=2)
        return (
            answer["model"],
            answer["usage"]["prompt_tokens"],
            len(set(server.states()) & {"idle", "busy"}) > 0,
        )

    with Daemon(config=model(SMALL, "aliases = ['chat']")) as server:
        first = ask(0)
        with steady_load(ask, 4) as answers:
            assert (
                server.reload(model(TINY, "aliases = ['chat']")).stdout == "Reloaded; 2 replicas replaced\n"
            )
            wait_for_more(answers)
        assert set(answers) == {first, answers[-1]} and first[1] != answers[-1][1]
        assert [model.id for model in server.client.models.list()] == [answers[-1][0]] == ["llama"]
        assert server.metric("replica_restarts_total") == server.metric("retried_requests_total") == 0
        assert server.metric("model_info", model="llama") == 2


def test_requests_wait_for_a_lone_replica_whose_file_was_replaced(tmp_path):
    shutil.copy(TINY, file := tmp_path / "model.gguf")
    with Daemon(config=model(file, replicas=1)) as server:
        with steady_load(lambda _: server.complete(max_tokens=2).status_code, 3) as statuses:
            for _ in range(5):
                file.touch()
                assert "1 replica replaced" in server.reload(model(file, replicas=1)).stdout
                wait_for_more(statuses)
        assert set(statuses) == {200} and server.metric("retried_requests_total") == 0


def test_a_waiting_request_never_passes_to_a_model_that_its_key_may_not_use():
    def config(source, name):
        return model(source, f"name = '{name}'", replicas=1) + OLD + f"models = ['{name}']\n"

    with Daemon(config=config(SMALL, "chat")) as server, ThreadPoolExecutor(2) as pool:
        with server.unread_request(key="old"):
            wait_until(lambda: server.states() == ["busy"])
            waiting = pool.submit(server.complete, key="old", model="chat", max_tokens=1)
            wait_until(lambda: server.status()["waiting"] == 1)
            reload = pool.submit(server.reload, config(TINY, "private"))
            wait_until(
                lambda: server.http.get("/v1/models/chat", headers={"x-api-key": "old"}).status_code == 404
            )
        assert waiting.result().json()["model"] == "chat"
        assert reload.result().stdout.strip().endswith("added: private; removed: chat")
        assert server.reload(config(TINY, "renamed")).stdout == "Reloaded; 0 replicas replaced\n"


def test_a_change_to_one_model_leaves_the_other_alone():
    first = model(TINY, "name = 'first'", replicas=1)
    with Daemon(config=first + model(TINY, replicas=1)) as server:
        before = pids(server)
        assert server.reload(first + model(TINY, "kernels = 'off'", replicas=1)).returncode == 0
        assert pids(server)[0] == before[0] and server.replicas()[1]["kernels"] == "off"


def test_a_broken_file_still_leads_the_command_to_its_daemon_which_counts_it():
    with Daemon(config=model(TINY, replicas=1)) as server:
        server.config.write_text(f"\ufefflisten = '{server.address}'\r\n[[model")
        assert_refused(run("reload", "--config", server.config), BAD_INPUT, "not reloaded", ":2: ")
        assert server.metric("reloads_total", outcome="failed") == 1


def test_the_public_port_has_no_control_and_a_missing_daemon_is_named():
    with Daemon(TINY, "--replicas", "1") as server:
        assert server.http.post("/reload").status_code == 404
    result = run("reload", "--listen", server.address)
    assert_refused(result, 1, "no daemon on this machine", server.address)
