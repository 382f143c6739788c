"""What agents can count on the prompt cache for."""

import os
import random
import re
import resource
import signal
import stat

import pytest
from agent_turns import Agents, prose

from daemon import (
    SMALL,
    STAND_INS,
    TINY,
    TINY_MODELS,
    Daemon,
    peak_bytes,
    wait_until,
)

HYBRID, WINDOWED = TINY_MODELS / "qwen35moe.gguf", TINY_MODELS / "gpt-oss.gguf"
MIB = 1 << 20


def computed(answer):
    """The worker's two accounts of it agree."""
    usage = answer["usage"]
    assert (
        usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        == answer["timings"]["prompt_n"]
    )
    return answer["timings"]["prompt_n"]


def conversation(system, *turns):
    roles = ["user", "assistant"] * len(turns)
    return [
        {"role": role, "content": text}
        for role, text in zip(["system", *roles], [system, *turns], strict=False)
    ]


@pytest.mark.parametrize("model", [SMALL, HYBRID], ids=["attention", "recurrent"])
def test_eight_interleaved_agents_compute_within_a_tenth_of_the_minimum(model):
    with Daemon(model, "--replicas", "1") as server:
        # The benchmark has the full size, which takes minutes.
        agents = Agents(server.url, system_tokens=500)
        agents.one_at_a_time(server.url, turns=3)
        minimum = agents.minimum(server.url)
    print(f"computed {agents.computed()}, and the minimum is {minimum}")
    assert minimum <= agents.computed() <= 1.1 * minimum


def assert_same_up_to_a_tie(warm, cold):
    """Rounding depends on where a prefill starts, and can tip a near tie."""
    warm, cold = (answer["choices"][0]["logprobs"] for answer in [warm, cold])
    for token, logprob, expected, odds in zip(
        warm["tokens"], warm["token_logprobs"], cold["tokens"], cold["top_logprobs"], strict=True
    ):
        assert logprob == pytest.approx(odds[token], abs=0.6)
        if token != expected:
            print(f"a tie: {odds}")
            assert odds[expected] - odds[token] < 0.6
            return


def test_alternating_conversations_some_cancelled_answer_as_they_do_cold(server):
    markers, rng = ["pelican", "walnut", "saffron", "glacier"], random.Random(1)
    histories = {marker: f"{marker} " * 70 + "\n" for marker in markers}
    for turn in range(3):
        for marker in markers:
            with server.unread_request(
                prompt=histories[rng.choice(markers)] + "cancelled " * 200, stream=True
            ):
                wait_until(lambda: server.states() == ["busy"])
            histories[marker] += f"{marker} " * 30 + marker
            keys = ["none", f"cold {marker} {turn}"]
            warm, cold = (
                server.complete(histories[marker], key, max_tokens=12, logprobs=2).json() for key in keys
            )
            assert turn == 0 or computed(warm) < computed(cold) / 2
            assert_same_up_to_a_tie(warm, cold)
            text = warm["choices"][0]["text"]
            assert [word for word in markers if word in text] == [marker]
            histories[marker] += text + "\n"


@pytest.mark.parametrize("model", [HYBRID, WINDOWED], ids=["recurrent", "sliding window"])
def test_a_model_that_cannot_rewind_computes_little_more_than_what_is_new(model):
    system = prose(random.Random(0), 100)
    with Daemon(model, "--replicas", "1") as server:

        def cost(*turns):
            return computed(server.chat(conversation(system, *turns), max_tokens=12))

        assert cost("first question") > 500
        assert cost("another conversation") < 60
        assert cost("first question", "not the answer that it gave", "second question") < 100
        assert cost("first question", "not the answer that it gave", "an edited question") < 60


@pytest.mark.parametrize(
    ("model", "words"), [(SMALL, 250), (STAND_INS / "qwen3.5-2b.gguf", 60)], ids=["attention", "recurrent"]
)
def test_a_budget_smaller_than_one_conversation_is_kept(model, words):
    def peak_with(mib):
        with Daemon(model, "--replicas", "1", "--prompt-cache-mib", str(mib)) as server:
            for seed in range(3):
                server.chat(conversation(prose(random.Random(seed), words), "a question"), max_tokens=10)
                held = server.metric("replica_prompt_cache_bytes")
                assert (
                    held == server.replicas()[0]["prompt_cache_bytes"] and mib * MIB / 4 <= held <= mib * MIB
                )
            return peak_bytes(server.replicas()[0]["pid"])

    assert peak_with(4) <= peak_with(0) + (4 + 8) * MIB, "8 MiB is the spread between two workers"


@pytest.mark.parametrize("model", [SMALL, HYBRID], ids=["attention", "recurrent"])
def test_a_conversation_is_warm_on_the_other_replica_and_after_a_restart_unless_its_files_are_damaged(
    model, tmp_path
):
    turns, config = [prose(random.Random(0), 200), "first"], f"prompt_cache_folder = '{tmp_path}'"

    def next_turn(server):
        answer = server.chat(conversation(*turns), max_tokens=10)
        turns.extend(["an answer", "the next question"])
        return computed(answer)

    with Daemon(model, "--replicas", "2", config=config) as server:
        cold = next_turn(server)
        [warm] = [replica for replica in server.replicas() if replica["prompt_cache_bytes"]]
        wait_until(lambda: not server.worker_is_saving(warm["pid"]))
        os.kill(warm["pid"], signal.SIGKILL)
        assert cold > 200 and next_turn(server) < 90
        server.terminate()
        assert server.process.wait(30) == 0
    with Daemon(model, "--replicas", "1", config=config) as server:
        assert next_turn(server) < 90
    for path in [tmp_path / "prompts-v1", *tmp_path.glob("*/*")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-1] + b"?")
    with Daemon(model, "--replicas", "1", config=config) as server:
        assert next_turn(server) > cold and server.metric("replica_restarts_total") == 0


def until_a_write_has_failed(server):
    answers = (server.complete([65 + number % 20] * 100, max_tokens=1) for number in range(10_000))
    wait_until(
        lambda: next(answers).raise_for_status() and "keeps new prompts in memory only" in server.log()
    )


def test_a_folder_that_cannot_be_written_stops_no_start_and_no_reload_and_is_used_once_it_can_be(tmp_path):
    (cache := tmp_path / "cache").touch()
    config = f"prompt_cache_folder = '{cache}'"
    with Daemon(TINY, "--replicas", "1", config=config) as server:
        assert "`prompt_cache_folder`" in server.log() and server.reload(config).returncode == 0
        until_a_write_has_failed(server)
        assert server.log().count("keeps new prompts in memory only") == 1
        cache.unlink()
        server.complete([90] * 100, max_tokens=1)
        wait_until(lambda: len(list(cache.glob("prompts-v1/*"))) > 1)


def test_a_limit_on_the_size_of_files_kills_no_worker(tmp_path):
    with Daemon(TINY, "--replicas", "1", config=f"prompt_cache_folder = '{tmp_path}'") as server:
        resource.prlimit(server.replicas()[0]["pid"], resource.RLIMIT_FSIZE, (1000, 1000))
        until_a_write_has_failed(server)
        assert server.metric("replica_restarts_total") == 0


def test_the_log_shows_where_a_prompt_departed_from_all_before_it(server):
    system = prose(random.Random(0), 300)
    for billing_first, least, most in [(True, 0, 15), (False, 256, 330)]:
        for request in (1, 2):
            lines = [f"x-billing: {request}", system][:: 1 if billing_first else -1]
            server.chat(conversation("\n".join(lines), "a question"), max_tokens=1)
        assert least <= int(re.findall(r"known_tokens=(\d+)", server.log())[-1]) <= most
