"""Metrics under the real Prometheus, and the files that read them."""

import json
import re
import subprocess
from urllib.parse import urlencode

import jsonschema
import pytest
import yaml
from served import fetch, free_port, running

from daemon import ROOT, TINY, Daemon, steady_load, wait_until

PROMETHEUS = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/numaserve.json").read_text())
RULES = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"][0]["rules"]


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_passes_the_rules_and_each_has_a_test_and_advice():
    promtool("check", "config", PROMETHEUS / "prometheus.yml")
    promtool("test", "rules", PROMETHEUS / "alerts.test.yml")
    for alert in [rule for rule in RULES if "alert" in rule]:
        assert f'"{alert["alert"]}"' in (PROMETHEUS / "alerts.test.yml").read_text()
        assert len(alert["annotations"]["description"]) > 100


def test_every_query_of_the_dashboard_has_data_under_load(tmp_path):
    address = f"127.0.0.1:{free_port()}"

    def values(query):
        for name, value in {"$__rate_interval": "1m", "$instance": ".+", "$model": ".+"}.items():
            query = query.replace(name, value)
        series = fetch(f"http://{address}/api/v1/query?{urlencode({'query': query})}")["data"]["result"]
        return [float(one["value"][1]) for one in series if one["value"][1] != "NaN"]

    tables = "[[model]]\nname = 'a \"b\" \\'\n[[key]]\nname = 'boss'\nsecret = 'boss'\nadmin = true"
    (key := tmp_path / "key").write_text("boss\n")
    with Daemon(TINY, "--replicas", "2", config=tables) as server:
        config = (
            (PROMETHEUS / "prometheus.yml")
            .read_text()
            .replace("15s", "1s")
            .replace("# authorization", "authorization")
            .replace("/etc/prometheus/numaserve.key", str(key))
            .replace("127.0.0.1:8080", server.address)
        )
        (file := tmp_path / "prometheus.yml").write_text(
            config.replace("alerts.yml", str(PROMETHEUS / "alerts.yml"))
        )
        command = [
            "prometheus",
            f"--config.file={file}",
            f"--storage.tsdb.path={tmp_path}",
            f"--web.listen-address={address}",
        ]
        with (
            running(command, lambda: values("up")),
            steady_load(lambda _: server.complete(key="boss", max_tokens=8, ignore_eos=True), 3),
        ):
            wait_until(lambda: any(values("increase(numaserve_key_generated_tokens_total[1m])")))
            queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
            for variable in DASHBOARD["templating"]["list"][1:]:
                metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
                queries.append(f'{metric}{{{label}!=""}}')
            assert len(queries) > 25 and [query for query in queries if not values(query)] == []
            picker = (ROOT / "deploy/kubernetes/endpoint-picker.yaml").read_text()
            names = re.findall(r"numaserve_\w+", picker + " ".join(rule["expr"] for rule in RULES))
            assert [name for name in names if not values(name)] == []
        text = server.http.get("/metrics", headers={"x-api-key": "boss"}).text
        promtool("check", "metrics", input=text)
        manual = (ROOT / "docs/reference/monitoring.md").read_text()
        assert [
            name for name in re.findall(r"# TYPE numaserve_(\w+)", text) if f"`{name}" not in manual
        ] == []


def test_the_dashboard_fits_grafanas_schema_and_can_be_provisioned():
    schema = subprocess.run(
        ["node", "grafana-schema.js"], cwd=ROOT / "tests/node", capture_output=True, check=True
    ).stdout
    jsonschema.validate(DASHBOARD, json.loads(schema))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**DASHBOARD, "graphTooltip": 9}, json.loads(schema))
    assert DASHBOARD["uid"] and not {"id", "__inputs"} & DASHBOARD.keys()
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"] if panel["type"] != "row"} == {
        "${datasource}"
    }
