"""Random requests, made from the API's own description."""

import subprocess
import sys
from pathlib import Path

from daemon import TINY, Daemon


def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_description(tmp_path):
    with Daemon(TINY, "--replicas", "1", "--context", "256", config="[[model]]\naliases = ['*']") as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            "--seed",
            "1",
        ]
        command += ["--checks", "not_a_server_error,content_type_conformance,response_schema_conformance"]
        command += ["--max-examples", "30", "--request-timeout", "300", "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        print(result.stdout[-3000:])
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr
        assert (
            server.metric("replica_restarts_total") == server.metric("requests_total", outcome="failed") == 0
        )
        assert server.metric("requests_total", outcome="completed") > 20
