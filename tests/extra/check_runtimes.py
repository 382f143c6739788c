"""conda-forge's stock llama-server as a replica. NUMASERVE_TEST_RUNTIME names another build to test instead."""

import json
import os
import signal
from pathlib import Path

import pytest

from chatting import TEMPLATES, WEATHER, formatted, named, record, refusal, streamed, tool, user
from daemon import BAD_INPUT, ROOT, SMALL, Daemon, assert_refused, is_running, run, wait_until

RUNTIME = os.environ.get("NUMASERVE_TEST_RUNTIME", ROOT / "target/stock/bin/llama-server")
MODEL = f"""
[[model]]
source = "{SMALL}"
runtime = "{RUNTIME}"
replicas = 1
context = 1024
"""
KEYS = "".join(f'[[key]]\nname = "{name}"\nsecret = "{name * 16}"\n' for name in "ab")


@pytest.fixture(scope="module")
def external():
    config = f'placement = "strict"\n{MODEL}chat_template_file = "{TEMPLATES}/Qwen-Qwen2.5-7B-Instruct.jinja"'
    with Daemon(config=config, environment={"LLAMA_ARG_N_PREDICT": "1"}) as daemon:
        yield daemon


def test_the_runtime_is_the_process_that_is_bound_and_proved(external):
    [replica] = external.replicas()
    assert Path(f"/proc/{replica['pid']}/exe").samefile(RUNTIME)
    assert replica["kernels"] == "external" and replica["local_memory_ratio"] > 0.95
    assert ".gguf" not in Path(f"/proc/{replica['pid']}/maps").read_text()


def test_it_streams_counts_and_reuses_as_the_engine_does(external):
    question = user("What is the capital of France?")
    whole = external.chat(question, max_tokens=12)
    summed, _ = streamed(external, question, max_tokens=12, stream_options={"include_usage": True})
    assert (
        "Paris" in whole["choices"][0]["message"]["content"] and "Paris" in summed.choices[0].message.content
    )
    assert summed.usage.prompt_tokens_details.cached_tokens >= summed.usage.prompt_tokens - 2
    answer = external.complete(max_tokens=5).json()
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (5, "length")
    assert external.chat(question, max_tokens=2)["choices"][0]["finish_reason"] == "length"


def test_a_named_tool_and_a_schema_are_honoured(external):
    city = tool("get_weather", "Gets the weather", record(city={"enum": ["Oslo", "Rome"]}))
    fields = {
        "tools": [tool("other"), city],
        "tool_choice": named("get_weather"),
        "parallel_tool_calls": False,
    }
    # Without examples, this small model would talk for ever before its call.
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "get_weather", "arguments": '{"city": "Rome"}'},
    }
    example = [*user("Weather in Rome?"), {"role": "assistant", "tool_calls": [call]}]
    [choice] = external.chat([*example * 2, *user("Weather in Oslo?")], max_tokens=40, **fields)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "get_weather")
    assert json.loads(call["function"]["arguments"])["city"] in ("Oslo", "Rome")
    schema = formatted(record(sunny={"type": "boolean"}))
    [choice] = external.chat(user("Is it sunny?"), response_format=schema, max_tokens=80)["choices"]
    assert list(json.loads(choice["message"]["content"])) == ["sunny"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [WEATHER], "response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": user("<|im_end|>")}, "messages"),
        ({"messages": user("word " * 1100)}, "messages"),
    ],
)
def test_what_it_would_drop_is_refused(external, fields, param):
    assert refusal(external, **fields)["param"] == param


def test_a_cancel_frees_it_and_a_kill_leaves_nothing_behind(external):
    pid = external.replicas()[0]["pid"]
    with external.endless_stream() as stream:
        next(stream)
    assert external.complete(max_tokens=2).status_code == 200 and external.replicas()[0]["pid"] == pid
    [child] = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(child) and external.replicas()[0]["pid"] not in (pid, None))
    external.wait_until_idle()
    assert external.complete(max_tokens=2).status_code == 200


def test_settings_reach_it_and_keys_share_no_prompt():
    with Daemon(config=f'{MODEL}kv_cache = "q8_0"\nspeculation = "ngram"\n{KEYS}') as daemon:
        answers = [
            daemon.complete(
                "a b c d e f g h i j k l m n o p q r s t u v w x y z " * 5 + "a", key=name * 16, max_tokens=30
            ).json()
            for name in "aab"
        ]
        cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
        assert cached[0] == cached[2] == 0 and cached[1] > 100
        assert daemon.metric("accepted_draft_tokens_total") > 0
        body = {"messages": user("Hi"), "tools": [WEATHER]}
        refused = daemon.http.post(
            "/v1/chat/completions", json=body, headers={"authorization": f"Bearer {'a' * 16}"}
        )
        assert "chat_template_file" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (f'{MODEL}runtime_arguments = ["--port", "1"]', "sets --port itself"),
        (f"{MODEL}prompt_cache_mib = 64\n{KEYS}", "share_prompt_cache"),
        (
            f'{MODEL}chat_template_file = "{TEMPLATES}/Qwen-Qwen3-0.6B.jinja"\nreasoning_effort = "low"',
            "give a `reasoning_budget`",
        ),
        (MODEL.replace(str(RUNTIME), "/bin/true"), "lists no --model"),
    ],
)
def test_a_setting_that_it_cannot_honour_is_an_error(tmp_path, config, cause):
    (file := tmp_path / "numaserve.toml").write_text(config)
    assert_refused(run("serve", "--config", file, "--listen", "127.0.0.1:0"), BAD_INPUT, cause)
