"""Kubernetes and a container engine are not run: their files are checked against their schemas."""

import subprocess

import kubernetes_validate
import yaml

from daemon import ROOT, TINY, reported

FOLDER = ROOT / "deploy/kubernetes"
MANIFESTS = {one["kind"]: one for one in yaml.safe_load_all((FOLDER / "numaserve.yaml").read_text())}


def test_the_manifests_fit_their_schemas_and_their_config_loads(tmp_path):
    for manifest in MANIFESTS.values():
        assert kubernetes_validate.validate(manifest, "1.34", strict=True)
    (file := tmp_path / "numaserve.toml").write_text(MANIFESTS["ConfigMap"]["data"]["numaserve.toml"])
    assert reported("plan", TINY, "--config", file)["replicas"][0]["model"] == "chat"


def test_the_containerfile_is_well_formed():
    linter = ROOT / "tests/node/node_modules/.bin/dockerfile-utils"
    result = subprocess.run(
        [linter, "lint", FOLDER / "Containerfile"], capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (0, "")
