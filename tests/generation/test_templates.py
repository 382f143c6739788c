"""Real models' templates, given in the config. The small model does not know them, so the grammar must lead."""

import json

import jsonschema
import pytest

from chatting import TEMPLATES, formatted, named, record, streamed, tool, user
from daemon import BAD_INPUT, SMALL, TINY, Daemon, assert_refused, run

SCHEMA = record(unit={"enum": ["C", "F"]}, days={"type": "integer", "minimum": 1, "maximum": 7})
FORECAST = {"tools": [tool("forecast", "", SCHEMA, strict=True)], "tool_choice": named("forecast")}


def serving(template, *settings):
    config = "\n".join(["[[model]]", f"chat_template_file = '{TEMPLATES / template}.jinja'", *settings])
    return Daemon(SMALL, "--replicas", "1", config=config)


@pytest.mark.parametrize(
    "template", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", "google-gemma-4-31B-it"]
)
def test_a_call_and_then_a_formatted_answer_with_reasoning_off_by_model(template):
    with serving(template, "reasoning_effort = 'none'") as server:
        assert (server.replicas()[0]["tool_mode"], server.replicas()[0]["reasoning"]) == ("native", True)
        [choice] = server.chat(user("The forecast?"), max_tokens=300, **FORECAST)["choices"]
        [call] = choice["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
        assert choice["finish_reason"] == "tool_calls" and "reasoning_content" not in choice["message"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
        messages = [*user("The forecast?"), choice["message"], result]
        [choice] = server.chat(messages, response_format=formatted(SCHEMA), max_tokens=300)["choices"]
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


def test_reasoning_is_apart_from_the_answer_and_keeps_to_its_budget_with_tools_too():
    question = user("Tell me about the sea.")
    with serving("Qwen3.5-4B", "reasoning_budget = 12") as server:

        def answer(**fields):
            reply = server.chat(question, **{"max_tokens": 40, "ignore_eos": True, **fields})
            return reply["choices"][0]["message"], reply["usage"]["completion_tokens_details"][
                "reasoning_tokens"
            ]

        message, tokens = answer()
        assert 8 <= tokens <= 13 and message["content"] and "think>" not in json.dumps(message)
        total, _ = streamed(server, question, max_tokens=40, ignore_eos=True)
        assert total.choices[0].message.reasoning_content == answer()[0]["reasoning_content"]
        message, tokens = answer(reasoning_budget=-1)
        assert (message["content"], tokens) == ("", 40)
        for off in [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]:
            message, tokens = answer(**off)
            assert message["content"] and "reasoning_content" not in message and tokens == 0
        message, tokens = answer(reasoning_budget=5, max_tokens=200, logit_bias={"9000": 30}, **FORECAST)
        assert 4 <= tokens <= 6 and message["tool_calls"][0]["function"]["name"] == "forecast"


def test_a_template_file_or_a_setting_that_cannot_work_stops_the_start(tmp_path):
    config, template = tmp_path / "numaserve.toml", tmp_path / "chat.jinja"
    for text, setting, cause in [
        (None, "", "chat.jinja"),
        ("", "", "not a Jinja template"),
        ("{% for message in messages %}", "", "`chat_template_file` cannot be read"),
        ("{{ messages[0].content }}", "reasoning_effort = 'high'", "does not reason"),
    ]:
        if text is not None:
            template.write_text(text)
        config.write_text(f"[[model]]\nchat_template_file = '{template}'\n{setting}")
        assert_refused(run("serve", TINY, "--listen", "127.0.0.1:0", "--config", config), BAD_INPUT, cause)
