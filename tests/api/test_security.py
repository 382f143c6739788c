"""Web pages, TLS, and the limits on clients."""

import socket
import ssl
import subprocess

import httpx
import pytest

from daemon import BAD_INPUT, TINY, Daemon, assert_refused, reported, run

KEY = "[[key]]\nname = 'a'\nsecret = 'none'\n"


def serving(config, *arguments, **options):
    return Daemon(TINY, "--replicas", "1", *arguments, config=config, **options)


def test_the_configs_limits_on_clients_reach_the_router():
    origin = "https://a.example.com"
    with serving(f"cors_origins = ['{origin}']\nclient_timeout_seconds = 1\nmax_connections = 2") as server:
        assert (
            server.http.get("/health", headers={"origin": origin}).headers["access-control-allow-origin"]
            == origin
        )
        with server.unread_request(), socket.create_connection(server.address.split(":")):
            assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 429
        with socket.create_connection(server.address.split(":"), timeout=30) as silent:
            assert silent.recv(1) == b""
        assert "NO API KEYS" not in server.log()


def test_a_public_address_without_keys_is_warned_of_and_found_by_loopback():
    with serving(KEY, "--listen", "0.0.0.0:0") as server:
        assert "NO API KEYS" not in server.log()
        server.config.write_text("")
        assert run("reload", "--listen", server.address.replace("0.0.0.0", "127.0.0.1")).returncode == 0
        assert "NO API KEYS ARE SET" in server.log()
    with serving("", "--listen", "0.0.0.0:0") as server:
        assert "NO API KEYS ARE SET" in server.log()


def certificate(folder, name):
    chain, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += [
        "-subj",
        f"/CN={name}",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-out",
        chain,
        "-keyout",
        key,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return chain, key


def tls(chain, key):
    return f"tls_certificate_file = '{chain}'\ntls_key_file = '{key}'\n"


def test_tls_serves_and_a_reload_takes_a_new_certificate(tmp_path):
    first, second = certificate(tmp_path, "first"), certificate(tmp_path, "second")
    trust_first, trust_second = (ssl.create_default_context(cafile=pair[0]) for pair in [first, second])
    for file in second:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    with serving(tls(*first), verify=trust_first) as server:
        assert server.url.startswith("https://") and server.complete(max_tokens=1).status_code == 200
        assert reported("status", "--listen", server.address)["replicas"][0]["state"] == "idle"
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://{server.address}/health", trust_env=False)
        for pair, cause in [
            ((second[0], first[1]), "cannot be used together"),
            (first[::-1], "it has none"),
            ((first[0],) * 2, "no private key"),
        ]:
            assert_refused(server.reload(tls(*pair)), BAD_INPUT, cause)
        assert server.reload(tls(*second)).returncode == 0
        assert httpx.get(f"{server.url}/health", verify=trust_second, trust_env=False).status_code == 200


def test_an_address_that_can_never_work_is_bad_input():
    assert_refused(run("serve", TINY, "--listen", "8080"), BAD_INPUT, "cannot listen on 8080")
