"""The OpenAI API, through the official client."""

import pytest

from daemon import GRANITE, SMALL, Daemon

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def chat(server, messages=QUESTION, **fields):
    fields = {"temperature": 0, "max_tokens": 24, **fields}
    return server.client.chat.completions.create(model=server.model, messages=messages, **fields)


def text_of(response):
    return response.choices[0].message.content


def test_the_quick_start_model_streams_a_sensible_answer_on_our_kernels(granite):
    with granite.client.chat.completions.stream(model=GRANITE, messages=QUESTION, temperature=0) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        answer = stream.get_final_completion()
    assert "Paris" in text_of(answer) and len(pieces) > 3
    assert answer.choices[0].finish_reason == "stop"
    assert {replica["kernels"] for replica in granite.replicas()} <= {
        "avx512-amx",
        "avx512-vnni",
        "avx2",
        "neon-i8mm",
        "neon",
    }
    for replica in granite.replicas():
        assert replica["streaming"].removesuffix("-prefetched") in ("one-stream", "two-streams")
        assert replica["batch_tokens"] == min(2048, replica["context"]), "its experts get a larger batch"


def test_a_streamed_chat_adds_up_to_the_whole_one(server):
    chat(server)  # so that both runs below reuse the same prefix
    whole = chat(server)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text_of(whole)
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [whole.choices[0].finish_reason] and reasons[-1]
    assert "Paris" in text_of(whole)
    assert last.choices == [] and last.usage == whole.usage
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens


def test_completions_take_text_or_tokens_and_stream(server):
    def complete(prompt, **fields):
        return server.client.completions.create(
            model=SMALL, prompt=prompt, temperature=0, max_tokens=6, **fields
        )

    whole = complete("Hello world")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (2, 6)
    assert whole.choices[0].finish_reason == "length"
    assert complete([19556, 905]).choices[0].text == whole.choices[0].text
    assert (
        "".join(chunk.choices[0].text for chunk in complete("Hello world", stream=True))
        == whole.choices[0].text
    )


def test_a_stop_string_ends_the_answer_even_inside_a_token(server):
    stopped = chat(server, stop=["nowhere", "is Par"])
    assert text_of(stopped) == text_of(chat(server)).partition("is Par")[0] != ""
    assert "Paris" not in text_of(stopped) and stopped.choices[0].finish_reason == "stop"


def test_a_seed_repeats_an_answer_and_another_seed_changes_it(server):
    story = [{"role": "user", "content": "Tell me a story."}]
    _, first, again, other = (
        text_of(chat(server, story, temperature=1.5, seed=seed)) for seed in (0, 1, 1, 2)
    )
    assert first == again != other


def test_a_stray_byte_arrives_as_valid_json(server):
    lone_lead_byte = "173"
    response = server.complete(max_tokens=3, logit_bias={lone_lead_byte: 100})
    assert response.json()["choices"][0]["text"] == "\ufffd" * 3


def test_the_next_turn_reuses_the_last_ones_tokens(server):
    opening = [{"role": "system", "content": "You answer briefly. " * 20}, *QUESTION]
    first = chat(server, opening)
    second = chat(server, [*opening, first.choices[0].message, {"role": "user", "content": "And of Italy?"}])
    assert first.usage.prompt_tokens_details.cached_tokens < 10
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert "Rome" in text_of(second)


def test_an_answer_with_no_limit_ends_with_the_context(tiny):
    usage = (body := tiny.complete([65] * 4090, ignore_eos=True).json())["usage"]
    assert (usage["total_tokens"], body["choices"][0]["finish_reason"]) == (4096, "length")


def test_the_model_is_listed_by_name(server):
    assert [(model.id, model.object) for model in server.client.models.list()] == [(SMALL, "model")]
    assert server.client.models.retrieve(SMALL).id == SMALL


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"messages": QUESTION, "logit_bias": {"999999": 1}}, 400, "`999999` is not a token id"),
        (
            {"messages": [{"role": "user", "content": " a" * 5000}]},
            400,
            "5030 tokens, but the context holds 4096",
        ),
        ({"messages": [{"role": "user", "content": " a" * 5000}], "stream": True}, 400, "context holds 4096"),
        ({"messages": [{"role": "user", "content": "a" * 300_000}]}, 400, "context holds 4096"),
        ({"messages": [{"role": "user", "content": "<|im_end|>" * 30_000}]}, 400, "context holds 4096"),
        ({"messages": [{"role": "user", "content": "", "name": "<reponame>" * 10**6}]}, 400, "has at least"),
        ({"messages": [{"role": "assistant", "reasoning": "<reponame>" * 10**6}]}, 400, "has at least"),
        ({"messages": [{"role": "user", "content": "a" * 10_000_000}]}, 400, "has at least"),
        ({"messages": [{"role": "user", "content": "a" * (16 << 20)}]}, 413, "limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause_and_the_next_request_works(server, body, status, cause):
    pid = server.replicas()[0]["pid"]
    response = server.http.post("/v1/chat/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (status, "invalid_request_error")
    assert cause in error["message"] and set(error) == {"message", "type", "param", "code"}
    assert "x-request-id" in response.headers
    assert server.complete(max_tokens=1).status_code == 200
    assert server.replicas()[0]["pid"] == pid


def test_metrics_count_a_request_and_nothing_records_its_text(server):
    names = ["prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"]
    before = [server.metric(name) for name in names] + [server.metric("requests_total", outcome="completed")]
    usage = server.complete("The password is swordfish", max_tokens=4).json()["usage"]
    after = [server.metric(name) for name in names] + [server.metric("requests_total", outcome="completed")]
    assert [b - a for a, b in zip(before, after, strict=True)] == [usage["prompt_tokens"], 4, 1, 1]
    assert server.metric("replica_state", replica="0", state="idle") == 1
    assert "swordfish" not in server.log() + server.http.get("/metrics").text
    assert (server.http.get("/health").status_code, server.http.get("/ready").status_code) == (200, 200)


def test_our_kernels_can_be_turned_off_by_a_variable(server):
    with Daemon(SMALL, environment={"NUMASERVE_KERNELS": "OFF"}) as stock:
        assert stock.replicas()[0]["kernels"] == "off"
        assert text_of(chat(stock, max_tokens=7)) == text_of(chat(server, max_tokens=7))
