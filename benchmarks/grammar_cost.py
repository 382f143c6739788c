"""What a grammar costs in decode speed.

    grammar_cost.py PATH/TO/numaserve MODEL...

Each round times a constrained answer and then a free one, with the same prompt and as many tokens.
"""

import sys

from served import Json, fetch, numaserve, spread

ROUNDS, MOST_TOKENS = 11, 120
PERSON = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "born": {"type": "string", "format": "date"},
    "role": {"enum": ["cook", "pilot", "nurse"]},
    "story": {"type": "string"},
}
PEOPLE = {
    "type": "array",
    "items": {"properties": PERSON, "required": list(PERSON), "type": "object"},
    "minItems": 9,
}
SCHEMA = {"type": "object", "properties": {"people": PEOPLE}, "required": ["people"]}
TOOLS = [{"type": "function", "function": {"name": "add_people", "parameters": SCHEMA}}]
CASES: dict[str, Json] = {
    "json_schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "a required call": {"tools": TOOLS, "tool_choice": "required"},
}


def decode(url: str, seed: int, text: str, **fields: object) -> Json:
    messages = [{"role": "user", "content": text}]
    return fetch(
        f"{url}/v1/chat/completions", {"messages": messages, "seed": seed, "ignore_eos": True, **fields}
    )


def main() -> None:
    binary, *models = sys.argv[1:]
    question = "Make up ten people with their name, age, date of birth, role and story, in JSON."
    for model in models:
        with numaserve(binary, model, "--replicas", "1") as url:
            for name, fields in CASES.items():
                length = decode(url, 0, question, max_tokens=50, **fields)["usage"]["prompt_tokens"]
                padded = question + " a" * (
                    length - decode(url, 0, question, max_tokens=1)["usage"]["prompt_tokens"]
                )
                ratios = []
                for seed in range(ROUNDS):
                    bound = decode(url, seed, question, max_tokens=MOST_TOKENS, **fields)["timings"]
                    free = decode(url, seed, padded, max_tokens=bound["predicted_n"])["timings"]
                    ratios.append(bound["predicted_per_second"] / free["predicted_per_second"])
                print(f"{model}, {name}: {spread(ratios, 3)} of the free speed")


if __name__ == "__main__":
    main()
