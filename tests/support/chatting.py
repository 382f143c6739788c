"""What the tests of the chat API share."""

from openai.lib.streaming.chat import ChatCompletionStreamState

from daemon import ROOT

TEMPLATES = ROOT / "target/llama-cpp-models/templates"


def user(content):
    return [{"role": "user", "content": content}]


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def tool(name, description="", parameters=None, **more):
    function = {"name": name, "description": description, "parameters": parameters, **more}
    return {"type": "function", "function": function}


def named(name):
    return {"type": "function", "function": {"name": name}}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def refusal(server, **fields):
    response = server.http.post(
        "/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 1, **fields}
    )
    assert response.status_code == 400, response.text[:300]
    return response.json()["error"]


def streamed(server, messages, **fields):
    """The SDK's own sum of a stream, and its chunks."""
    with server.client.chat.completions.with_streaming_response.create(
        model=server.model, messages=messages, stream=True, extra_body={"temperature": 0, **fields}
    ) as response:
        state, chunks = ChatCompletionStreamState(), list(response.parse())
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot, chunks


WEATHER = tool("get_weather", "Get the current weather in a city", record(city={"type": "string"}))
