"""Counts the prompt tokens that agents' conversations cost, and times the first turn after a restart.

agent_turns.py PATH/TO/numaserve MODEL
"""

import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from served import Json, fetch, numaserve, spread

CONVERSATIONS, TURNS, SYSTEM_TOKENS, RESULT_TOKENS, ANSWER_TOKENS, ROUNDS = 8, 10, 2000, 150, 8, 3
WORDS = [
    "the",
    "order",
    "stock",
    "price",
    "city",
    "river",
    "open",
    "close",
    "read",
    "write",
    "file",
    "table",
    "north",
    "green",
    "seven",
    "quickly",
]


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words))


def chat(url: str, messages: list[Json], key: str = "none", tokens: int = ANSWER_TOKENS) -> Json:
    body = {"messages": messages, "temperature": 0, "max_tokens": tokens}
    return fetch(f"{url}/v1/chat/completions", body, key)


class Agents:
    """Conversations that share a system prompt. Each turn brings a long result and gets a short answer."""

    def __init__(self, url: str, system_tokens: int = SYSTEM_TOKENS) -> None:
        def tokens_in(words: int) -> int:
            messages = [{"role": "user", "content": prose(random.Random(0), words)}]
            return int(chat(url, messages, "sizing", 1)["usage"]["prompt_tokens"])

        tokens_a_word = (tokens_in(110) - tokens_in(10)) / 100
        self.result_words = round(RESULT_TOKENS / tokens_a_word)
        system = {"role": "system", "content": prose(random.Random(0), round(system_tokens / tokens_a_word))}
        self.histories: list[list[Json]] = [[system] for _ in range(CONVERSATIONS)]
        self.usages: list[list[Json]] = [[] for _ in range(CONVERSATIONS)]

    def next_prompt(self, number: int) -> list[Json]:
        history = self.histories[number]
        result = f"{number} {prose(random.Random(f'{number} {len(history)}'), self.result_words)}"
        return [*history, {"role": "user", "content": result}]

    def take_turn(self, url: str, number: int) -> None:
        prompt = self.next_prompt(number)
        answer = chat(url, prompt)
        self.histories[number] = [*prompt, answer["choices"][0]["message"]]
        self.usages[number].append(answer["usage"])

    def one_at_a_time(self, url: str, turns: int = TURNS) -> None:
        for turn in range(turns * CONVERSATIONS):
            self.take_turn(url, turn % CONVERSATIONS)

    def all_at_once(self, url: str) -> None:
        def converse(number: int) -> None:
            for _ in range(TURNS):
                self.take_turn(url, number)

        with ThreadPoolExecutor(CONVERSATIONS) as pool:
            list(pool.map(converse, range(CONVERSATIONS)))

    def computed(self) -> int:
        usages = [usage for turns in self.usages for usage in turns]
        return sum(
            usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages
        )

    def minimum(self, url: str) -> int:
        """Each conversation's last prompt, less what it generated, with the system prompt counted once."""
        opening = [self.histories[0][0], {"role": "user", "content": ""}]
        shared = int(chat(url, opening, tokens=1)["usage"]["prompt_tokens"])
        generated = sum(usage["completion_tokens"] - 1 for turns in self.usages for usage in turns[:-1])
        return int(shared + sum(turns[-1]["prompt_tokens"] - shared for turns in self.usages) - generated)


def seconds_to_first_token(url: str, prompt: list[Json], key: str) -> float:
    started = time.perf_counter()
    chat(url, prompt, key, 1)
    return time.perf_counter() - started


def main() -> None:
    binary, model = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        disk = f"prompt_cache_folder = '{folder}'"
        for name, replicas, config in [
            ("one replica", 1, ""),
            ("two", 2, ""),
            ("two, with the disk", 2, disk),
        ]:
            with numaserve(binary, model, "--replicas", str(replicas), config=config) as url:
                agents = Agents(url)
                (agents.one_at_a_time if replicas == 1 else agents.all_at_once)(url)
                computed, minimum = agents.computed(), agents.minimum(url)
            print(f"{name}: {computed} tokens computed, {computed / minimum:.3f} times the least ({minimum})")
        rounds = []
        for number in range(ROUNDS):
            with numaserve(binary, model, "--replicas", "2", config=disk) as url:
                prompt = agents.next_prompt(number)
                rounds.append(
                    [seconds_to_first_token(url, prompt, key) for key in ("none", f"cold {number}")]
                )
    warm, cold = zip(*rounds, strict=True)
    ratios = [cold / warm for warm, cold in rounds]
    print(f"after a restart: {spread(warm)} s, cold {spread(cold)} s, {spread(ratios, 1)} times sooner")


if __name__ == "__main__":
    main()
