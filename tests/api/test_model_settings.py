"""What a model's table and a key's table do to an answer."""

import pytest

from daemon import BAD_INPUT, TINY, TINY_MODELS, Daemon, assert_refused, run

ADAPTER = TINY_MODELS / "heads/llama-adapter.gguf"


def table(name, *settings):
    return "\n".join(["[[model]]", f"source = '{TINY}'", f"name = '{name}'", *settings, ""])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = [
        f"prompt_cache_folder = '{tmp_path_factory.mktemp('cache')}'\n",
        table("plain"),
        table("greedy", "temperature = 0", "presence_penalty = 2", "max_tokens = 20"),
        table("tuned", f"lora = '{ADAPTER}'"),
        table("untuned", f"lora = '{ADAPTER}'", "lora_scale = 0"),
        "[[key]]\nname = 'any'\nsecret = 'none'\n[[key]]\nname = 'short'\nsecret = 'short'\nmax_tokens = 30\n",
    ]
    with Daemon(config="".join(config)) as daemon:
        yield daemon


def choice(server, model, **fields):
    return server.complete(model=model, **{"max_tokens": 20, "ignore_eos": True, **fields}).json()["choices"][
        0
    ]


def test_a_models_sampling_holds_where_the_request_gives_none(server):
    assert choice(server, "greedy", temperature=None) == choice(server, "plain", presence_penalty=2)
    assert choice(server, "greedy", temperature=None, presence_penalty=0) == choice(server, "plain")
    assert choice(server, "greedy", temperature=2, seed=1) != choice(server, "greedy")


def test_an_adapter_changes_the_answer_by_its_scale_and_shares_no_cached_prompt(server):
    def odds(model):
        return choice(server, model, prompt="ab " * 100, max_tokens=3, logprobs=0)["logprobs"][
            "token_logprobs"
        ]

    plain = odds("plain")
    first = server.complete("ab " * 100, model="tuned", max_tokens=1).json()
    assert first["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert odds("untuned") == pytest.approx(plain, abs=0.05) != odds("tuned")


def test_a_keys_limit_shortens_an_answer_and_never_lengthens_one(server):
    for model, asked, expected in [
        ("plain", 99, 30),
        ("plain", None, 30),
        ("plain", 5, 5),
        ("greedy", None, 20),
    ]:
        answer = server.complete(key="short", model=model, max_tokens=asked, ignore_eos=True).json()
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (
            expected,
            "length",
        )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (f"lora = '{TINY_MODELS}/heads/qwen35moe-adapter.gguf'", "`lora` cannot be used"),
        ("lora = '/absent.gguf'", "`lora` cannot be used"),
        ("lora_scale = 2", "needs a `lora`"),
        ("temperature = 3", "`temperature` runs from 0 to 2"),
        ("keep_loaded = true\nidle_seconds = 5", "not both"),
        ("[[key]]\nname = 'a'\nsecret = 'a'\nmodels = ['chta']", "no model is called that"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, settings, cause):
    (config := tmp_path / "numaserve.toml").write_text(table("chat", settings))
    assert_refused(run("serve", "--config", config, "--listen", "127.0.0.1:0"), BAD_INPUT, cause)
