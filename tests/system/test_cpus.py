"""One binary for every CPU: what it does on older ones, and what its AVX-512 code asks for."""

import json
import os
import re
import subprocess

import httpx
import pytest

from daemon import BINARY, TINY_MODELS

# All of Cascade Lake's extensions that compute, as GNU as names them. Each brings those that it builds on.
CASCADE_LAKE = (
    "generic64+avx512f+avx512cd+avx512bw+avx512dq+avx512vl+avx512_vnni"
    "+avx2+fma+f16c+bmi+bmi2+lzcnt+popcnt+movbe+adx+prfchw+cx16"
)


def emulated(cpu, *arguments):
    # Without check=off, QEMU warns of each system feature of the model that it does not emulate.
    return ["qemu-x86_64", "-cpu", f"{cpu},check=off", BINARY, *arguments]


@pytest.mark.parametrize("architecture", ["llama", "qwen35moe", "gpt-oss", "grids"])
def test_a_worker_answers_on_a_cpu_without_avx512(architecture, tmp_path):
    # The daemon would start its worker by exec, which leaves the emulator.
    spec = {
        "model_files": [str(TINY_MODELS / f"{architecture}.gguf")],
        "socket": str(tmp_path / "socket"),
        "context": 512,
        "batch_tokens": 512,
        "threads": {phase: [min(os.sched_getaffinity(0))] for phase in ("prefill", "decode")},
        "engine": {},
        "drops_page_cache": False,
        "prompt_cache": {"memory_bytes": 0},
        "chat": {"reasoning": {"chat_template_kwargs": {}}},
        "defaults": {"max_tokens": 4, "token_ids": "Model", "truncates": False},
    }
    generation = {
        "sampling": {"ignore_eos": True},
        "answers": 1,
        "echoes": False,
        "max_tokens": 4,
        "stop": [],
    }
    request = {"Complete": [[{"String": "Long enough for a prefill's kernels"}], generation]}
    with subprocess.Popen(emulated("Haswell", "worker", json.dumps(spec)), stdout=subprocess.PIPE) as worker:
        try:
            report = worker.stdout.readline()
            assert report, f"the worker ended with {worker.wait()}"
            assert json.loads(report).get("Ok", {}).get("kernels") == "avx2", report
            with httpx.Client(transport=httpx.HTTPTransport(uds=spec["socket"]), timeout=120) as client:
                prepared = client.post("http://worker/prepare", json={"request": request, "cache_scope": ""})
                job = prepared.raise_for_status().json()["job"]
                answer = client.post("http://worker/run", json={"job": job, "images": []})
        finally:
            worker.kill()
    end = json.loads(re.findall(r"^data: (.*)", answer.raise_for_status().text, re.MULTILINE)[-1])["End"]
    assert end["outcome"]["Completed"]["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("command", ["serve --listen 127.0.0.1:0", "pull"])
@pytest.mark.parametrize(
    "cpu", ["Nehalem", "SandyBridge", "Haswell,-avx2", "Haswell,-fma", "Haswell,-f16c", "Haswell,-bmi2"]
)
def test_an_older_cpu_is_told_what_it_needs(cpu, command):
    arguments = emulated(cpu, *command.split(), TINY_MODELS / "llama.gguf")
    result = subprocess.run(arguments, check=False, capture_output=True, text=True, timeout=10)
    assert (result.returncode, result.stdout) == (78, ""), result.stderr
    [line] = result.stderr.splitlines()
    assert "AVX2, FMA, F16C and BMI2" in line


def avx512_instructions():
    """The instructions of our functions that use zmm or mask registers, in a form that assembles again."""
    options = ["--disassemble", "--demangle", "--no-show-raw-insn", "--no-addresses"]
    listing = subprocess.check_output(["objdump", *options, BINARY], text=True)
    instructions = set()
    for function in listing.split("\n\n"):
        name, _, body = function.partition("\n")
        # Any crate of ours, since a kernel may be inlined into its caller.
        # Those that use AMX's tiles run only where the CPU has them.
        if "numaserve" in name and re.search(r"%zmm|%k[0-7]", body) and "%tmm" not in body:
            for line in body.splitlines():
                instruction = re.sub(r"<.*", ".", line.partition("#")[0]).strip()
                if not re.search(
                    r"\b(nop[wl]?|int3)\b", instruction
                ):  # padding, with prefixes that as refuses
                    instructions.add(instruction)
    return sorted(instructions)


def assemble_for_cascade_lake(instructions, folder):
    command = ["as", "--64", f"-march={CASCADE_LAKE}", "-o", folder / "assembled.o"]
    source = "".join(f"{instruction}\n" for instruction in instructions)
    return subprocess.run(command, check=False, input=source, capture_output=True, text=True)


def test_the_avx512_kernels_use_only_what_cascade_lake_has(tmp_path):
    instructions = avx512_instructions()
    assert any(re.match(r"vpdpbusd .*%zmm", instruction) for instruction in instructions)
    result = assemble_for_cascade_lake(instructions, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "instruction",
    [
        pytest.param("vpermb %zmm0,%zmm1,%zmm2", id="VBMI"),
        pytest.param("vpshldw $1,%zmm0,%zmm1,%zmm2", id="VBMI2"),
        pytest.param("vdpbf16ps %zmm0,%zmm1,%zmm2", id="BF16"),
        pytest.param("vgf2p8affineqb $0,%zmm0,%zmm1,%zmm2", id="GFNI"),
        pytest.param("{vex} vpdpbusd %ymm0,%ymm1,%ymm2", id="AVX-VNNI"),
    ],
)
def test_the_assembler_rejects_what_came_after_cascade_lake(instruction, tmp_path):
    result = assemble_for_cascade_lake([instruction], tmp_path)
    assert result.returncode != 0 and re.search("not supported|unsupported instruction", result.stderr)
