"""OpenAI's Responses and Anthropic's Messages, through their own clients."""

import asyncio
import json
import os
import re
import signal

import agents
import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from chatting import TEMPLATES, WEATHER, record, user
from daemon import SMALL, Daemon

CONFIG = f"""
key = [{{name = "one", secret = "none"}}]
[[model]]
aliases = ['*']
[[model]]
source = '{SMALL}'
name = 'thinker'
chat_template_file = '{TEMPLATES}/Qwen3.5-4B.jinja'
"""
TEMPERATURES = {"Paris": "17 degrees", "Tokyo": "29 degrees"}
TWO_CITIES = "What is the weather in Paris and in Tokyo?"
FUNCTION = WEATHER["function"]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}
THINKING = {"model": "thinker", "extra_body": {"temperature": 0, "ignore_eos": True}}


@pytest.fixture(scope="module")
def server():
    """The small model twice: as it is, and with a template that reasons."""
    with Daemon(SMALL, "--context", "512", config=CONFIG) as daemon:
        yield daemon


def claude(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def checked_events(server, **fields):
    """Each holds to the SDK's type, which the SDK itself does not check."""
    with server.client.responses.stream(**fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for event in events:
        adapter.validate_python(event.to_dict(warnings=False))
    return events


def streamed_message(server, **fields):
    with claude(server).messages.stream(**fields) as stream:
        return stream.get_final_message()


def test_the_openai_sdk_goes_on_from_a_stored_response(granite):
    fields = {"tools": [{"type": "function", **FUNCTION}], **GREEDY}
    first = checked_events(granite, input=TWO_CITIES, **fields)[-1].response
    cities = {call.call_id: json.loads(call.arguments)["city"] for call in first.output}
    assert list(cities.values()) == ["Paris", "Tokyo"]
    results = [
        {"type": "function_call_output", "call_id": call, "output": TEMPERATURES[city]}
        for call, city in cities.items()
    ]
    last = checked_events(granite, input=results, previous_response_id=first.id, **fields)[-1].response
    assert "17" in last.output_text and "29" in last.output_text and last.status == "completed"
    assert last.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_the_agents_sdk_sends_the_whole_conversation(granite):
    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city"""
        return TEMPERATURES[city]

    async def check():
        client = openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="none")
        model, settings = agents.OpenAIResponsesModel("any", client), agents.ModelSettings(temperature=0)
        agent = agents.Agent("helper", model=model, model_settings=settings, tools=[get_weather])
        run = agents.Runner.run_streamed(agent, TWO_CITIES)
        async for _ in run.stream_events():
            pass
        steps = [[item.type for item in response.output] for response in run.raw_responses]
        assert steps == [["function_call"] * 2, ["message"]]
        assert "17" in run.final_output and "29" in run.final_output

    agents.set_tracing_disabled(True)
    asyncio.run(check())


def test_the_anthropic_sdk_runs_a_tool_loop(granite):
    tool = {"name": "get_weather", "description": FUNCTION["description"]}
    fields = {"tools": [{**tool, "input_schema": FUNCTION["parameters"]}], "max_tokens": 200, **GREEDY}
    first = streamed_message(granite, messages=user(TWO_CITIES), **fields)
    assert [call.input for call in first.content] == [{"city": "Paris"}, {"city": "Tokyo"}]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": TEMPERATURES[call.input["city"]]}
        for call in first.content
    ]
    messages = [*user(TWO_CITIES), {"role": "assistant", "content": first.content}, *user(results)]
    last = streamed_message(granite, messages=messages, **fields)
    assert "17" in last.content[0].text and "29" in last.content[0].text
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")


def test_a_conversation_has_the_same_text_in_every_dialect_and_its_second_turn_is_cached(server):
    system = "Answer briefly."

    # Each gives its text, the prompt's tokens, and those that were cached.
    def chat(messages):
        reply = server.chat([{"role": "system", "content": system}, *messages], max_tokens=8)
        usage, text = reply["usage"], reply["choices"][0]["message"]["content"]
        return text, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]

    def responses(messages):
        reply = server.client.responses.create(
            instructions=system, input=messages, max_output_tokens=8, **GREEDY
        )
        return reply.output_text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens

    def claudes(messages):
        fields = {"system": [{"type": "text", "text": system}], "messages": messages}
        reply = claude(server).messages.create(max_tokens=8, **fields, **GREEDY)
        cached, count = reply.usage.cache_read_input_tokens, claude(server).messages.count_tokens
        assert count(model="any", **fields).input_tokens == reply.usage.input_tokens + cached
        return reply.content[0].text, reply.usage.input_tokens + cached, cached

    dialects = [chat, responses, claudes]
    for country, dialect in zip(["France", "Japan", "Italy"], dialects, strict=True):
        question = user(f"What is the capital of {country}?")
        text, first_tokens, _ = dialect(question)
        conversation = [*question, {"role": "assistant", "content": text}, *user("And of Spain?")]
        assert dialect(conversation)[2] >= first_tokens
    # All three now reuse the same prefix, and so round alike.
    answers = {dialect(conversation) for dialect in dialects}
    assert len(answers) == 1 and answers.pop()[0]


def test_a_cut_reply_and_a_stop_sequence_say_so(server):
    story = {"messages": user("Tell me a story."), **GREEDY}
    server.chat(story["messages"], max_tokens=1)  # so that every run below reuses the same prefix
    events = checked_events(server, input=story["messages"], max_output_tokens=6, **GREEDY)
    assert [event.type.removeprefix("response.") for event in events] == [
        *["created", "in_progress", "output_item.added", "content_part.added"],
        *["output_text.delta"] * 6,
        *["output_text.done", "content_part.done", "output_item.done", "incomplete"],
    ]
    cut = events[-1].response
    assert cut.status == cut.output[0].status == "incomplete"
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert streamed_message(server, max_tokens=6, **story).stop_reason == "max_tokens"
    stop = f" {cut.output_text.split()[2]}"
    stopped = streamed_message(server, max_tokens=6, stop_sequences=["never", stop], **story)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == cut.output_text.partition(stop)[0]


def test_both_sdks_parse_a_structured_answer(server):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    question = user("Is water wet?")
    response = server.client.responses.parse(input=question, text_format=Verdict, **GREEDY)
    message = claude(server).messages.parse(messages=question, output_format=Verdict, max_tokens=40, **GREEDY)
    assert isinstance(response.output_parsed, Verdict) and isinstance(message.parsed_output, Verdict)


def test_reasoning_comes_apart_keeps_to_its_budget_and_can_be_handed_back(server):
    question = user("Tell me about the sea.")

    def think(**thinking):
        return streamed_message(server, messages=question, max_tokens=24, thinking=thinking, **THINKING)

    assert [block.type for block in think(type="disabled").content] == ["text"]
    think(type="adaptive")  # so that both runs below reuse the same prefix
    shown = think(type="enabled", budget_tokens=6)
    assert [block.type for block in shown.content] == ["thinking", "text"] and shown.content[0].thinking
    assert 4 <= shown.usage.output_tokens_details.thinking_tokens <= 7
    hidden = think(type="enabled", budget_tokens=6, display="omitted")

    def count(content):
        messages = [*question, {"role": "assistant", "content": content}]
        messages[-1]["content"] += [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]
        messages += user([{"type": "tool_result", "tool_use_id": "a"}])
        return claude(server).messages.count_tokens(model="thinker", messages=messages).input_tokens

    assert hidden.content[0].thinking == ""
    assert count(hidden.content[:1]) == count(shown.content[:1]) > count([])
    response = checked_events(server, input=question, max_output_tokens=6, **THINKING)[-1].response
    assert [item.type for item in response.output] == ["reasoning"] and response.output[0].content[0].text
    assert response.usage.output_tokens_details.reasoning_tokens == 6


def test_a_custom_tools_input_keeps_to_its_grammar(granite):
    rules = 'start: "BEGIN" LF line~1..3 "END"\nline: "+" /[a-z "]{1,20}/ LF\n%import common.LF'
    reply = granite.client.responses.create(
        input="Add the line hello.",
        tools=[
            {
                "type": "custom",
                "name": "edit",
                "format": {"type": "grammar", "syntax": "lark", "definition": rules},
            }
        ],
        tool_choice={"type": "custom", "name": "edit"},
        **GREEDY,
    )
    [call] = reply.output
    assert re.fullmatch(r'BEGIN\n(\+[a-z "]{1,20}\n){1,3}END', call.input), call


def test_the_openai_sdk_reads_and_deletes_a_stored_response(server):
    responses = server.client.responses
    kept = responses.create(input="Hi", max_output_tokens=1, **GREEDY)
    assert responses.retrieve(kept.id).to_dict() == kept.to_dict()
    responses.delete(kept.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(kept.id)


def test_what_the_engine_refuses_is_named_as_the_client_sent_it(server):
    schema = record(a={"not": {}})
    strict = {"name": "f", "strict": True}
    for fields, param in [
        ({"input": "word " * 600, "stream": False}, "input"),
        ({"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}, "text.format"),
        ({"tools": [{"type": "function", "parameters": schema, **strict}]}, "tools[0].parameters"),
        (
            {"tools": [{"type": "custom", "name": "f", "format": {"syntax": "regex", "definition": "("}}]},
            "tools[0].format",
        ),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.responses.create(**{"input": "Hi", "stream": True, **fields})
        assert refusal.value.param == param
    tools = [{"input_schema": schema, **strict}]
    with pytest.raises(anthropic.BadRequestError) as refusal:
        streamed_message(server, messages=user("Hi"), tools=tools, max_tokens=1, **GREEDY)
    assert refusal.value.body["error"]["param"] == "tools[0].input_schema"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        streamed_message(server, messages=user("word " * 600), max_tokens=1, **GREEDY)


def test_an_answer_that_its_key_cuts_short_does_not_blame_the_context():
    config = "[[key]]\nname = 'brief'\nsecret = 'brief'\nmax_tokens = 5"
    with Daemon(SMALL, "--replicas", "1", config=config) as server:
        reply = claude(server, "brief").messages.create(
            model=SMALL, messages=user("Tell a story."), max_tokens=100, extra_body={"ignore_eos": True}
        )
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 5)


def test_the_anthropic_sdk_knows_an_error_and_its_request(server):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        claude(server, "sk-wrong").messages.create(messages=user("Hi"), max_tokens=1, **GREEDY)
    assert raised.value.body["request_id"] == raised.value.request_id


def test_a_begun_answer_goes_on_as_the_whole_one_would_have(server):
    question = user("What is the capital of France?")
    whole = streamed_message(server, messages=question, max_tokens=12, **GREEDY).content[0].text
    begun, rest = whole[: whole.index(" is")], whole[whole.index(" is") :]
    messages = [*question, {"role": "assistant", "content": begun}]
    went_on = streamed_message(server, messages=messages, max_tokens=12, stop_sequences=["."], **GREEDY)
    assert (went_on.content[0].text, went_on.stop_sequence) == (rest.partition(".")[0], ".")
    assert "Paris" in went_on.content[0].text


def test_a_worker_that_dies_in_a_stream_raises_in_both_sdks(server):
    def read_and_kill(stream, model, first_output):
        [pid] = [replica["pid"] for replica in server.replicas() if replica["model"] == model]
        next(event for event in stream if event.type == first_output)
        os.kill(pid, signal.SIGKILL)
        list(stream)

    endless = {"extra_body": {"ignore_eos": True}, "stream": True}
    with pytest.raises(openai.APIError, match="replica stopped"):
        stream = server.client.responses.create(input="Hi", **endless)
        read_and_kill(stream, SMALL, "response.output_item.added")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        stream = claude(server).messages.create(
            model="thinker", messages=user("Hi"), max_tokens=500, **endless
        )
        read_and_kill(stream, "thinker", "content_block_start")
