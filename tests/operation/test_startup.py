"""What cannot be served ends the daemon with one line, and with no restart loop."""

import math
import os
import resource
import socket

import gguf
import pytest

from daemon import BAD_INPUT, SMALL, TINY, Daemon, assert_refused, pulled, run


def serve(*arguments, **options):
    return run("serve", "--listen", "127.0.0.1:0", *arguments, **options)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "model.gguf"),
        (lambda model: b"", "empty"),
        (lambda model: b"<html>Not found</html>" * 10, "not a GGUF"),
        (lambda model: model[:100_000], "truncated"),
        (lambda model: model[:-1000], "truncated"),
        (lambda model: model.replace(b"llama", b"yeti!", 1), "unknown model architecture: 'yeti!'"),
        (lambda model: model.replace(b"blk.3.ffn_up", b"blk.3.ffn_XX", 1), "blk.3.ffn_up.weight"),
    ],
)
def test_a_bad_model_file(tmp_path, contents, cause):
    path = tmp_path / "model.gguf"
    if contents:
        path.write_bytes(contents(pulled(SMALL).read_bytes()))
    assert_refused(serve(path), BAD_INPUT, str(path), cause)


def test_a_bad_config(tmp_path):
    path = tmp_path / "numaserve.toml"
    assert_refused(serve("--config", path), BAD_INPUT, "cannot read the config")
    path.write_text(f'[[model]]\nsource = "{SMALL}"\nreplica = 2\n')
    assert_refused(serve("--config", path), BAD_INPUT, f"{path}:3", "the nearest is `replicas`")


@pytest.mark.parametrize(("mib", "stage"), [(130, "cannot load"), (300, "cannot set up a context")])
def test_a_lack_of_memory_is_worth_another_try(mib, stage):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (mib << 20,) * 2)

    assert_refused(serve(SMALL, "--replicas", "1", "--context", "8192", preexec_fn=limit), 1, stage, "alloc")


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(run("serve", SMALL, "--listen", address), 1, address, "in use", "--listen")


def test_more_replicas_than_cores():
    assert_refused(serve(SMALL, "--replicas", "5000"), BAD_INPUT, "lower --replicas")


def test_a_context_longer_than_the_models_own():
    assert_refused(serve(SMALL, "--context", "8193"), BAD_INPUT, "8192 tokens", "smaller --context")


def test_a_simulated_topology_on_which_binding_would_do_nothing():
    environment = {**os.environ, "HWLOC_SYNTHETIC": "pack:2 [numa] core:2 pu:1"}
    assert_refused(serve(SMALL, env=environment), 1, "HWLOC_SYNTHETIC")


def test_a_pulled_model_needs_no_hub():
    path = pulled(SMALL)
    with socket.create_server(("127.0.0.1", 0)) as hub:
        result = run(
            "pull", SMALL, env={**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        )
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert result.stdout == f"{path}\n"


def test_a_split_model_is_served_whole_and_a_missing_part_is_named(tmp_path, tiny):
    reader = gguf.GGUFReader(TINY)
    writer = gguf.GGUFWriter(
        tmp_path / "small.gguf", "llama", split_max_tensors=math.ceil(len(reader.tensors) / 3)
    )
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    with Daemon(tmp_path / "small-00001-of-00003.gguf", "--replicas", "1") as server:
        assert server.model == "small"
        split, whole = (one.complete(key="split", max_tokens=8, logprobs=1).json() for one in (server, tiny))
        assert split["choices"] == whole["choices"]
    (tmp_path / "small-00002-of-00003.gguf").unlink()
    assert_refused(serve(tmp_path / "small-00001-of-00003.gguf"), BAD_INPUT, "small-00002-of-00003.gguf")
