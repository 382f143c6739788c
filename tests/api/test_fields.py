"""Several answers, log-probabilities, and the routes around generation."""

import math

import pytest

from chatting import streamed, user
from daemon import STAND_INS, Daemon, wait_until

STORY = user("Tell me a story.")


def test_several_answers_differ_repeat_with_their_seed_and_stream_the_same(server):
    fields = {"n": 3, "seed": 1, "temperature": 1.5, "max_tokens": 12}
    server.chat(STORY, **fields)
    whole = server.chat(STORY, **fields)
    texts = [choice["message"]["content"] for choice in whole["choices"]]
    assert len(set(texts)) == 3 and [choice["index"] for choice in whole["choices"]] == [0, 1, 2]
    assert whole["usage"]["completion_tokens"] == 36
    total, _ = streamed(server, STORY, **fields)
    assert [(choice.message.content, choice.finish_reason) for choice in total.choices] == [
        (text, "length") for text in texts
    ]


def test_a_recurrent_model_starts_each_answer_from_the_prompt_alone():
    with Daemon(STAND_INS / "qwen3.5-35b-a3b.gguf", "--replicas", "1") as server:
        answer = server.chat(user("word " * 60), n=3, max_tokens=3, logprobs=True)
        first, *others = (
            [token["logprob"] for token in choice["logprobs"]["content"]] for choice in answer["choices"]
        )
        assert others == [pytest.approx(first, abs=0.01)] * 2
        assert answer["timings"]["predicted_ms"] < answer["timings"]["prompt_ms"] / 2, "the prefill is shared"


def test_logprobs_are_the_models_own_and_spell_the_answer(server):
    [choice] = server.chat(STORY, logprobs=True, top_logprobs=20, max_tokens=8)["choices"]
    tokens = choice["logprobs"]["content"]
    assert bytes(byte for token in tokens for byte in token["bytes"]).decode() == choice["message"]["content"]
    for token in tokens:
        odds = [math.exp(other["logprob"]) for other in token["top_logprobs"]]
        assert token["top_logprobs"][0].items() <= token.items()
        assert len(odds) == 20 and odds == sorted(odds, reverse=True) and 0.2 < sum(odds) <= 1
    [pushed] = server.chat(STORY, logprobs=True, max_tokens=1, logit_bias={"9000": 100})["choices"]
    assert pushed["logprobs"]["content"][0]["logprob"] < -5
    total, _ = streamed(server, STORY, logprobs=True, max_tokens=8)
    assert [token.token for token in total.choices[0].logprobs.content] == [
        token["token"] for token in tokens
    ]


def test_a_completion_has_the_older_form_of_logprobs_and_can_echo(server):
    [choice] = server.complete(max_tokens=4, logprobs=2).json()["choices"]
    logprobs = choice["logprobs"]
    assert "".join(logprobs["tokens"]) == choice["text"] and logprobs["text_offset"][1] == len(
        logprobs["tokens"][0]
    )
    assert [max(top.values()) for top in logprobs["top_logprobs"]] == logprobs["token_logprobs"]


@pytest.mark.parametrize(
    "fields", [{"stop": ["a time", "\n"]}, {"logit_bias": {"173": 100}}, {"logit_bias": {"44": 100}}]
)
def test_streamed_text_equals_whole_text(server, fields):
    server.chat(STORY, max_tokens=1)
    [whole] = server.chat(STORY, max_tokens=9, **fields)["choices"]
    [total] = streamed(server, STORY, max_tokens=9, **fields)[0].choices
    assert (total.message.content, total.finish_reason) == (
        whole["message"]["content"],
        whole["finish_reason"],
    )
    assert total.message.content


def test_every_role_and_form_of_content_reaches_the_model(server):
    def prompt_tokens(text):
        parts, call = [{"type": "text", "text": text}], {"name": "f", "arguments": f'{{"a": "{text}"}}'}
        messages = [
            {"role": "developer", "content": parts},
            {"role": "user", "content": text, "name": "ann"},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": text}]},
            {"role": "system", "content": text},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": parts},
            {"role": "assistant", "function_call": call},
            {"role": "function", "name": "f", "content": text},
        ]
        return server.chat(messages, max_tokens=1)["usage"]["prompt_tokens"]

    assert prompt_tokens("one two") == prompt_tokens("one") + 8


def test_the_counters_agree_with_the_engines_timings(server):
    names = ["prefill_tokens", "prefill_seconds", "decode_tokens", "decode_seconds"]
    before = [server.metric(f"replica_{name}_total") for name in names]
    timings = server.complete(max_tokens=11, ignore_eos=True).json()["timings"]
    assert timings["cache_n"] + timings["prompt_n"] == 4
    added = [server.metric(f"replica_{name}_total") - was for name, was in zip(names, before, strict=True)]
    assert added == pytest.approx(
        [timings["prompt_n"], timings["prompt_ms"] / 1e3, 10, timings["predicted_ms"] / 1e3]
    )


def test_tokenizing_waits_for_no_replica(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    with server.unread_request():
        wait_until(lambda: server.states() == ["busy"])
        assert post("/tokenize", content="Hello world") == {"tokens": [19556, 905]}
        tokens = post("/tokenize", content="né <|im_end|> 🦀", with_pieces=True)["tokens"]
        assert {"id": 2, "piece": "<|im_end|>"} in tokens and isinstance(tokens[-1]["piece"], list)
        assert post("/detokenize", tokens=[token["id"] for token in tokens]) == {
            "content": "né <|im_end|> 🦀"
        }
        assert 2 not in post("/tokenize", content="<|im_end|>", parse_special=False)["tokens"]
        assert post("/detokenize", tokens=[10**6])["error"]["param"] == "tokens"
        assert server.states() == ["busy"]
    server.wait_until_idle()
