"""Runs a job in the two-node virtual machine, and reads its labelled lines."""

import json
import re
import subprocess

from daemon import ROOT


class Guest:
    def __init__(self, output):
        self.output = output

    def lines(self, label):
        return re.findall(rf"^{label} (.*)$", self.output, re.MULTILINE)

    def text(self, label):
        return "\n".join(self.lines(label))

    def replicas(self, label):
        return json.loads("".join(self.lines(label)))["replicas"]

    def answer(self, label):
        return json.loads(self.lines(label)[0])["choices"][0]["text"]

    def pages_by_node(self, label):
        anonymous = " ".join(line for line in self.lines(label) if "file=" not in line)
        return [sum(map(int, re.findall(rf" N{node}=(\d+)", anonymous))) for node in (0, 1)]

    def policies(self, label):
        return {line.split()[1] for line in self.lines(label)}


def run_in_guest(job, *arguments, options=()):
    machine = [ROOT / "tests/tools/two-node-vm", "--timeout", "1500", *options]
    command = [*machine, "--", "bash", ROOT / "tests/system" / job, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr
    return Guest(result.stdout)
