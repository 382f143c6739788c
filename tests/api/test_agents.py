"""Real clients, and a real model that was trained on tools."""

import asyncio
import json
import os
import subprocess

import agents
import openai
import pydantic

from chatting import WEATHER, formatted, named, record, streamed, tool, user
from daemon import ROOT

TEMPERATURES = {"Paris": 17, "Tokyo": 29, "Oslo": 23}
TWO_CITIES = user("What is the weather in Paris and in Tokyo?")


def run_loop(server, messages, tools, functions):
    """Gives each step's calls, and the final answer. `messages` grows by all of them."""
    steps = []
    while len(steps) < 6:
        answer = server.client.chat.completions.create(
            model="any", messages=messages, tools=tools, temperature=0
        )
        [choice] = answer.choices
        messages.append(choice.message)
        if choice.finish_reason != "tool_calls":
            assert choice.finish_reason == "stop"
            return steps, choice.message.content
        steps.append([])
        for call in choice.message.tool_calls:
            arguments = json.loads(call.function.arguments)
            steps[-1].append((call.function.name, arguments))
            result = json.dumps(functions[call.function.name](**arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise AssertionError(steps)


def weather(city):
    return {"city": city, "temperature_celsius": TEMPERATURES[city]}


def test_the_mode_is_in_the_status_and_the_log(granite):
    assert (granite.replicas()[0]["tool_mode"], granite.replicas()[0]["reasoning"]) == ("generic", False)
    assert "tool_mode=generic" in granite.log()


def test_two_cities_give_two_calls_and_both_results_are_used(granite):
    steps, answer = run_loop(granite, list(TWO_CITIES), [WEATHER], {"get_weather": weather})
    assert steps == [[("get_weather", {"city": "Paris"}), ("get_weather", {"city": "Tokyo"})]]
    assert "17" in answer and "29" in answer


def test_a_loop_of_three_steps_finishes_and_each_uses_the_last_ones_result(granite):
    number, messages = {"type": "integer"}, []
    tools = [
        tool("get_order", "Get an order, with its customer_id", record(order_id=number)),
        tool("get_customer", "Get a customer, with their city", record(customer_id=number)),
        WEATHER,
    ]
    functions = {
        "get_order": lambda order_id: {"order_id": order_id, "customer_id": 482},
        "get_customer": lambda customer_id: {"customer_id": customer_id, "city": "Oslo"},
        "get_weather": weather,
    }
    # A model of this size answers after one result, so the agent hands it its plan a step at a time.
    for task, call in [
        ("Get order 17.", ("get_order", {"order_id": 17})),
        ("Get the customer of that order.", ("get_customer", {"customer_id": 482})),
        ("Get the current weather in that customer's city.", ("get_weather", {"city": "Oslo"})),
    ]:
        messages += user(task)
        steps, answer = run_loop(granite, messages, tools, functions)
        assert steps == [[call]], answer
    assert "23" in answer


def test_two_streamed_calls_have_their_own_indexes_and_ids_and_add_up_to_the_whole_answer(granite):
    granite.chat(TWO_CITIES, tools=[WEATHER])  # so that both runs below reuse the same prefix
    [whole] = granite.chat(TWO_CITIES, tools=[WEATHER])["choices"]
    total, chunks = streamed(granite, TWO_CITIES, tools=[WEATHER])
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    firsts = [delta for delta in deltas if delta.id]
    assert [(first.index, first.type) for first in firsts] == [(0, "function"), (1, "function")]
    assert firsts[0].id != firsts[1].id and len(deltas) > 6
    assert total.choices[0].finish_reason == whole["finish_reason"] == "tool_calls"
    assert [
        (call.function.name, call.function.arguments) for call in total.choices[0].message.tool_calls
    ] == [
        (call["function"]["name"], call["function"]["arguments"]) for call in whole["message"]["tool_calls"]
    ]
    assert whole["message"]["content"] is None


def test_the_choice_of_tools_is_honoured_against_the_models_own(granite):
    history = tool(
        "get_climate", "Get the average weather of a city in past years", record(city={"type": "string"})
    )

    def called(messages=TWO_CITIES, **fields):
        [choice] = granite.chat(messages, tools=[WEATHER, history], max_tokens=120, **fields)["choices"]
        return [call["function"]["name"] for call in choice["message"].get("tool_calls", [])]

    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("get_climate")]}}
    assert called(tool_choice=named("get_climate")) == ["get_climate"]
    assert set(called(tool_choice=subset)) == {"get_climate"}
    assert called(parallel_tool_calls=False) == ["get_weather"]
    assert called(tool_choice="none") == called(user("Hello!")) == []
    assert called(user("Hello!"), tool_choice="required")


def test_the_python_sdks_stream_helper_parses_a_strict_tool(granite):
    class GetWeather(pydantic.BaseModel):
        """Get the current weather in a city"""

        city: str

    tools = [openai.pydantic_function_tool(GetWeather)]
    with granite.client.chat.completions.stream(
        model="any", messages=TWO_CITIES, tools=tools, temperature=0
    ) as stream:
        done = [
            event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"
        ]
    assert done == [GetWeather(city="Paris"), GetWeather(city="Tokyo")]


def test_the_node_sdk(granite):
    environment = {**os.environ, "OPENAI_BASE_URL": f"{granite.url}/v1"}
    command = ["node", "--test", "--test-reporter=tap", "client.test.js"]
    result = subprocess.run(
        command, cwd=ROOT / "tests/node", env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0 and "# pass 4" in result.stdout, result.stdout + result.stderr


def test_the_agents_sdk_runs_plain_streamed_and_with_tools_and_a_typed_output(granite):
    class Report(pydantic.BaseModel):
        temperature_celsius: int

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city"""
        asked.append(city)
        return json.dumps(weather(city))

    async def check():
        client = openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="none")
        model, settings = (
            agents.OpenAIChatCompletionsModel("any", client),
            agents.ModelSettings(temperature=0),
        )
        plain = agents.Agent("helper", instructions="Answer briefly.", model=model, model_settings=settings)
        assert "Paris" in (await agents.Runner.run(plain, "What is the capital of France?")).final_output
        with_tool = plain.clone(tools=[get_weather])
        run = agents.Runner.run_streamed(with_tool, "What is the weather in Oslo?")
        events = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert "23" in run.final_output and text.endswith(run.final_output) and asked == ["Oslo"]
        typed = await agents.Runner.run(with_tool.clone(output_type=Report), "What is the weather in Tokyo?")
        assert (typed.final_output, asked) == (Report(temperature_celsius=29), ["Oslo", "Tokyo"])

    asked = []
    agents.set_tracing_disabled(True)
    asyncio.run(check())


def test_arguments_come_in_the_order_that_the_model_wants(granite):
    number = {"type": "integer"}
    schema = {**record(path={"type": "string"}, limit=number, offset=number), "required": ["path"]}
    question = user("Read the file a.txt with offset 100 and limit 20.")
    [call] = granite.chat(question, tools=[tool("read_file", "Read a file", schema)])["choices"][0][
        "message"
    ]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"path": "a.txt", "offset": 100, "limit": 20}


def test_the_descriptions_in_a_pydantic_model_are_instructions(granite):
    class Facts(pydantic.BaseModel):
        value: str = pydantic.Field(description="The capital city of the country")

    answer = granite.client.chat.completions.parse(
        model="any", messages=user("Japan"), response_format=Facts, temperature=0
    )
    assert "Tokyo" in answer.choices[0].message.parsed.value


def test_a_schema_that_allows_other_members_is_answered_and_not_recited(granite):
    class Pet(pydantic.BaseModel):
        name: str

    class Owner(pydantic.BaseModel):
        name: str
        age: int
        pets: list[Pet]

    fields = {"response_format": formatted(Owner.model_json_schema()), "max_tokens": 150}
    [choice] = granite.chat(user("Ann, 31, has a cat called Bo."), **fields)["choices"]
    assert Owner.model_validate_json(choice["message"]["content"]).age == 31
