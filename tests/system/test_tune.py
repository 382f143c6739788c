"""`tune`, and the two modes of `bench` that it is built on."""

import csv
import io
import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from chatting import TEMPLATES, WEATHER, user
from daemon import BAD_INPUT, BINARY, ROOT, SMALL, TINY, assert_refused, reported, run


def figures(row):
    return {figure["name"]: figure["value"] for figure in row["figures"]}


def written(path, *cases):
    path.write_text("\n".join(map(json.dumps, cases)))
    return path


def weather(category, *cities):
    question = f"What is the weather in {' and in '.join(cities)}?"
    calls = [{"name": "get_weather", "arguments": {"city": city}} for city in cities]
    return {"category": category, "messages": user(question), "tools": [WEATHER], "expected_calls": calls}


@pytest.fixture(scope="module")
def proxies(tmp_path_factory, granite):
    """The arguments of a `tune`, and a maker of runtimes that all give the Granite model's answers."""
    folder = tmp_path_factory.mktemp("proxies")
    cases = written(folder / "cases.jsonl", weather("parallel", "Paris", "Tokyo"), weather("single", "Oslo"))
    (config := folder / "mine.toml").write_text(
        f'# Mine\n[[model]]\nsource = "{TINY}"\nreplicas = 1\ncontext = 4096\n'
        f'chat_template_file = "{TEMPLATES}/Qwen-Qwen2.5-7B-Instruct.jinja"\n'
    )

    def runtime(name, delay, calls="keep"):
        words = [
            sys.executable,
            "-S",
            str(ROOT / "tests/system/runtime_proxy.py"),
            granite.url,
            str(folder),
            str(delay),
            calls,
        ]
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (folder / name).chmod(0o755)
        return folder / name

    yield ["tune", "--config", config, "--workload", cases], runtime


def test_a_faster_runtime_that_drops_parallel_calls_is_vetoed(proxies, tmp_path):
    tune, runtime = proxies
    tries = [f"--try=runtime={path}" for path in (runtime("drops", 0, "drop"), runtime("fast", 0))]
    output = tmp_path / "tuned.toml"
    tune = [*tune, "--baseline", runtime("slow", 0.25), *tries, "--try=speculation=mtp", "--output", output]
    results = reported(*tune)
    baseline, drops, fast, failed = results["rows"]
    assert figures(baseline)["right_percent"] == 100 and figures(drops)["speed_up"] > 1
    assert drops["verdict"].startswith("vetoed") and "parallel falls from 5 to 0" in drops["verdict"]
    assert "no prediction heads" in failed["failure"]
    assert results["winner"] == fast["id"] and fast["runtime"] == "proxy"
    assert output.read_text().startswith("# Mine") and '/fast"' in output.read_text()
    assert run("plan", "--config", output).returncode == 0
    assert_refused(run(*tune), BAD_INPUT, "--force")


def test_of_two_identical_candidates_neither_wins(proxies, tmp_path):
    tune, runtime = proxies
    same, output = runtime("same", 0.1), tmp_path / "tuned.toml"
    results = reported(*tune, "--baseline", same, "--try", f"runtime={same}", "--output", output)
    assert results["winner"] is None and not output.exists()
    assert [row["repetitions"] for row in results["rows"]] == [5, 5]
    assert results["rows"][1]["verdict"].startswith(("within the noise", "too small a gain", "slower"))


def test_what_would_spoil_a_run_is_refused_before_it(tmp_path):
    for flag in ["--output", "--html"]:
        assert f"cannot write {tmp_path}/no/file" in run("tune", TINY, flag, tmp_path / "no/file").stderr
    assert_refused(run("bench", "serving", TINY, "--set", "kv_cach=q8_0"), BAD_INPUT, "`kv_cache`")


def test_a_sweep_keeps_failed_rows_and_goes_on_after_an_interruption(tmp_path):
    lists = ["--placement", "node,unbound", "--kv-cache", "q8_0,turbo3", "--depth", "16", "--rounds", "2"]
    sweep = ["bench", "sweep", TINY, *lists, "--json"]
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen([BINARY, *sweep], stderr=subprocess.PIPE, text=True, env=environment) as first:
        assert any("row 3 of 4" in line for line in first.stderr)
        first.send_signal(signal.SIGINT)
    second = run(*sweep, env=environment)
    assert "going on after" in second.stderr and not list(tmp_path.rglob("*.jsonl"))
    rows = json.loads(second.stdout)["rows"]
    assert [row["repetitions"] for row in rows] == [2, 0, 2, 0] and "need a `runtime`" in rows[1]["failure"]
    assert all(figure["value"] > 0 and figure["deviation"] is not None for figure in rows[2]["figures"])
    [again] = reported(*shlex.split(rows[2]["command"])[1:])["rows"]
    assert again["id"] == rows[2]["id"] != rows[0]["id"] and again["kernel"] == os.uname().release


def test_serving_scores_a_url_and_shows_users_text_as_text(server, tmp_path):
    asked = {"messages": user("What is the capital of France?"), "max_tokens": 12}
    cases = written(
        tmp_path / "cases.jsonl",
        {**asked, "category": "<b>right", "expected_text": "paris"},
        {**asked, "category": "wrong", "expected_text": "Lyon"},
        {**asked, "category": "wrong", "temperature": -1},
    )
    flags = ["--url", server.url, "--workload", cases, "--concurrency", "1,2", "--rounds", "2"]
    results = reported("bench", "serving", *flags, "--html", tmp_path / "report.html")
    found = figures(results["rows"][1])
    assert (found["errors"], found["right_percent"], found["right_percent:<b>right"]) == (2, 50, 100)
    assert (
        0 < found["first_token_p50_seconds"] < found["total_p95_seconds"] and found["tokens_per_second"] > 0
    )
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;right" in page and "<b>right" not in page and "<svg" in page and "src=" not in page

    results["rows"][0]["settings"] = "=1+1"
    (saved := tmp_path / "saved.json").write_text(json.dumps(results))
    first, _ = csv.DictReader(io.StringIO(run("bench", "show", saved, "--csv").stdout))
    assert (first["settings"], float(first["right_percent"])) == ("'=1+1", 50)


def test_serving_runs_the_built_in_cases_on_a_config():
    flags = [
        "--set",
        "speculation=ngram",
        "--set",
        "replicas=1",
        "--limit",
        "2",
        "--concurrency",
        "1",
        "--rounds",
        "1",
    ]
    [row] = reported("bench", "serving", SMALL, *flags)["rows"]
    assert figures(row)["errors"] == 0 and "right_percent:no_call" in figures(row)
    assert "--set 'speculation=ngram'" in row["command"] and "kernels" in row["runtime"]


def test_a_bad_line_is_refused_with_its_number(tmp_path):
    cases = written(tmp_path / "cases.jsonl", {"messages": user("Hi")}, {"message": "Hi"})
    assert_refused(run("tune", SMALL, "--workload", cases), BAD_INPUT, "cases.jsonl:2:", "`messages`")
