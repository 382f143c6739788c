"""Schemas hold, even for a model that knows nothing of tools."""

import datetime
import enum
import json
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from chatting import WEATHER, formatted, named, record, refusal, streamed, tool, user

LEAVES = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 500},
    {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 100},
    {"type": "number", "minimum": 0.25, "maximum": 0.75, "multipleOf": 0.25},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "enum": ["north", "süd", 'a "b"']},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}\w?$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"type": ["string", "null"], "maxLength": 5},
    {"const": [1, {"a": None}]},
    {"$ref": "#/$defs/point"},
]


def random_value(rng, depth):
    match rng.randrange(8 if depth else 1):
        case 1:
            return {"type": "array", "items": random_value(rng, depth - 1), "minItems": 1, "maxItems": 2}
        case 2:
            return {"anyOf": [random_value(rng, depth - 1), {"type": "null"}]}
        case 3:
            return random_record(rng, depth - 1)
    return rng.choice(LEAVES)


def random_record(rng, depth):
    names = rng.sample(["id", "city", "größe", "two words", "name"], rng.randint(1, 3))
    properties = {name: random_value(rng, depth) for name in names}
    return {**record(**properties), "required": rng.sample(names, rng.randint(1, len(names)))}


@pytest.mark.parametrize(("daemon", "requests", "limit"), [("tiny", 200, 600), ("server", 12, 160)])
def test_required_and_named_requests_all_give_valid_calls(request, daemon, requests, limit):
    server = request.getfixturevalue(daemon)
    point, endings = record(x={"type": "integer", "minimum": 0, "maximum": 9}), []
    for seed in range(requests):
        rng = random.Random(seed)
        schemas = {"find": point, "find_all": {**random_record(rng, 1 + seed % 2), "$defs": {"point": point}}}
        tools = [tool(name, "", schema, strict=rng.random() < 0.5) for name, schema in schemas.items()]
        wanted = rng.choice([None, "find_all"])
        fields = {"tool_choice": named(wanted) if wanted else "required", "temperature": 0.8, "seed": seed}
        # Left free, this model repeats its call to the limit more often than not.
        fields["parallel_tool_calls"] = seed % 10 == 9
        [choice] = server.chat(user("Find all of them."), tools=tools, max_tokens=limit, **fields)["choices"]
        endings.append(choice["finish_reason"])
        calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
        assert endings[-1] == "length" or wanted is None or [call["name"] for call in calls] == [wanted], seed
        for call in calls:
            checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
            jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]], format_checker=checker)
    print(f"{endings.count('tool_calls')} whole, and {endings.count('length')} at the limit")
    assert set(endings) <= {"tool_calls", "length"} and endings.count("tool_calls") >= 0.8 * requests
    assert server.metric("invalid_tool_calls_total") == 0


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    size: Size


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    friend: "Cat | None"


class Owner(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=10)
    id: pydantic.UUID4
    badge: uuid.UUID | None
    born: datetime.date
    code: str = pydantic.Field(pattern=r"^\w{2}\s\d\S$")
    place: tuple[Annotated[int, pydantic.Field(ge=0, lt=90)], bool]
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_an_answer_keeps_to_what_pydantic_emits(server):
    for seed in range(3):
        fields = {"response_format": formatted(Owner.model_json_schema()), "seed": seed, "temperature": 1}
        [choice] = server.chat(user("Describe a pet's owner."), max_tokens=400, **fields)["choices"]
        assert Owner.model_validate_json(choice["message"]["content"]) and choice["finish_reason"] == "stop"
    parsed = server.client.chat.completions.parse(
        model=server.model, messages=user("A dog"), response_format=Dog
    )
    assert parsed.choices[0].message.parsed.kind == "dog"


def test_json_object_gives_an_object_streamed_or_not_and_ends_even_if_the_model_may_not(server):
    question, fields = user("Give Ann's name and age as JSON."), {"response_format": {"type": "json_object"}}
    server.chat(question, max_tokens=1)
    [whole] = server.chat(question, max_tokens=200, ignore_eos=True, **fields)["choices"]
    assert isinstance(json.loads(whole["message"]["content"]), dict) and whole["finish_reason"] == "stop"
    total, chunks = streamed(server, question, **fields)
    assert total.choices[0].message.content == whole["message"]["content"] and len(chunks) > 5


@pytest.mark.parametrize("pattern", ["(unclosed", "^(?!a)b", r"(a)\1"])
def test_a_pattern_that_cannot_be_enforced_is_refused_except_in_an_ordinary_tool(server, pattern):
    schema = record(word={"type": "string", "pattern": pattern, "maxLength": 4})
    for fields in [
        {"response_format": formatted(schema)},
        {"tools": [WEATHER, tool("say", "", schema, strict=True)]},
    ]:
        error = refusal(server, **fields)
        assert "`pattern` at #/properties/word" in error["message"] and error["code"] == "invalid_schema"
    assert error["param"] == "tools[1].function.parameters" and "`say`" in error["message"]
    [choice] = server.chat(user("Hi"), tools=[tool("say", "", schema)], tool_choice=named("say"))["choices"]
    assert len(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["word"]) <= 4


def test_dozens_of_tools_work_and_one_may_have_a_huge_length_bound(server):
    path = {"type": "string", "description": "A path", "enum": ["a.txt", "b.txt"]}
    tools = [tool(f"tool_{number}", "Acts on a file", record(path=path)) for number in range(40)]
    tools.append(tool("write", "", record(text={"type": "string", "maxLength": 2**31 - 1}), strict=True))
    for choice, key in [("required", "path"), (named("write"), "text")]:
        total, _ = streamed(server, user("Write hello."), tools=tools, tool_choice=choice, max_tokens=30)
        assert key in total.choices[0].message.tool_calls[0].function.arguments


def test_long_arguments_arrive_as_they_are_written(server):
    essay = tool("write", "", record(text={"type": "string", "minLength": 100_000}))
    total, chunks = streamed(
        server, user("Write a story."), tools=[essay], tool_choice="required", max_tokens=600
    )
    pieces = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert total.choices[0].finish_reason == "length" and len(pieces) > 400 and max(map(len, pieces)) < 100


def test_a_whole_call_that_blank_lines_follow_to_the_limit_is_not_called_cut_off(tiny):
    [line_break] = tiny.http.post("/tokenize", json={"content": "\n"}).json()["tokens"][-1:]
    fields = {"tools": [tool("f", "", record())], "tool_choice": "required", "logit_bias": {line_break: 100}}
    whole = tiny.chat(user("Hi"), parallel_tool_calls=False, **fields)["usage"]["completion_tokens"]
    for parallel in (False, True):
        [choice] = tiny.chat(user("Hi"), parallel_tool_calls=parallel, max_tokens=whole - 5, **fields)[
            "choices"
        ]
        assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == ("tool_calls", 1)


def test_a_schema_of_501_optional_properties_is_served(server):
    schema = {"type": "object", "properties": {f"p{number}": {} for number in range(501)}}
    [choice] = server.chat(user("Hi"), response_format=formatted(schema), max_tokens=40)["choices"]
    assert choice["message"]["content"].lstrip().startswith("{")
