"""A reload applies all of a config or none of it, and costs no request."""

import shutil
import signal

from chatting import user

from daemon import (
    BAD_INPUT,
    SMALL,
    TINY,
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
            == "Reloaded; 0 replicas replaced\n"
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
            (model(TINY, replicas=1), "cannot change how many replicas"),
            ("log_format = 'json'\n" + model(TINY), "cannot change `log_format`"),
        ]:
            assert_refused(server.reload(config + "\n" + NEW), BAD_INPUT, "not reloaded", cause)
            assert pids(server) == before
        with steady_load(lambda _: server.complete(key="old", max_tokens=2).status_code, 1) as statuses:
            failed = server.reload(model(TINY, f"chat_template_file = '{broken}'") + OLD + NEW)
            assert_refused(failed, BAD_INPUT, "`chat_template_file` cannot be read")
        server.wait_until_idle()
        assert pids(server)[0] != before[0] and pids(server)[1] == before[1], "only the first was tried"
        assert set(statuses) == {200} and server.complete(key="new").status_code == 401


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
