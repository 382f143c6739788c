"""Web pages, TLS, and the limits on clients."""

import contextlib
import socket
import ssl
import subprocess
import time

import httpx
import pytest

from daemon import BAD_INPUT, TINY, Daemon, assert_refused, reported, run, wait_until

KEY = "[[key]]\nname = 'a'\nsecret = 'none'\n"
BODY = {"prompt": "a", "max_tokens": 1}


def serving(config, *arguments, **options):
    return Daemon(TINY, "--replicas", "1", *arguments, config=config, **options)


def from_page(server, origin, **headers):
    return server.http.post("/v1/completions", json=BODY, headers={"origin": origin, **headers})


def test_no_other_page_can_drive_a_server_without_keys():
    with serving("") as server:
        port = server.address.rpartition(":")[2]
        for origin, host in [
            ("https://example.com", server.address),
            ("null", server.address),
            ("http://127.0.0.1:1", server.address),
            (f"http://rebound.example.com:{port}", f"rebound.example.com:{port}"),
        ]:
            refused = from_page(server, origin, host=host)
            assert (refused.status_code, refused.json()["error"]["code"]) == (403, "foreign_origin")
            assert not any(name.startswith("access-control") for name in refused.headers)
        for host in [server.address, f"localhost:{port}", f"[::1]:{port}"]:
            assert from_page(server, f"http://{host}", host=host).status_code == 200
        assert "NO API KEYS" not in server.log()


def test_cors_is_for_the_listed_origins_alone():
    with serving(f"cors_origins = ['https://a.example.com']\n{KEY}") as server:

        def preflight(origin):
            asked = {
                "access-control-request-method": "POST",
                "access-control-request-headers": "authorization",
            }
            return server.http.options("/v1/completions", headers={"origin": origin, **asked})

        allowed = preflight("https://a.example.com")
        assert allowed.is_success and allowed.headers["access-control-allow-headers"] == "authorization"
        unknown_key = from_page(server, "https://a.example.com")
        assert (unknown_key.status_code, unknown_key.headers["access-control-allow-origin"]) == (
            401,
            "https://a.example.com",
        )
        for answer in [
            preflight("https://b.example.com"),
            from_page(server, "https://b.example.com", authorization="none"),
        ]:
            assert "access-control-allow-origin" not in answer.headers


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


def until_closed(server, sent):
    with socket.create_connection(server.address.split(":"), timeout=30) as connection:
        connection.sendall(sent)
        received = b""
        with contextlib.suppress(ConnectionResetError):
            while more := connection.recv(1 << 16):
                received += more
        return received


def test_slow_and_large_senders_are_cut_off_but_a_slow_answer_is_not():
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n"
    with serving("client_timeout_seconds = 1") as server:
        assert until_closed(server, b"") == until_closed(server, head) == b""
        assert b" 408 " in until_closed(server, head + b"content-length: 9\r\n\r\n{")
        assert b" 413 " in until_closed(server, head + b"content-length: 17000000\r\n\r\n")
        assert b" 431 " in until_closed(server, head + b"x: " + b"a" * 70_000)
        chunked = server.http.post("/v1/completions", content=iter([b" " * (16 << 20), b" "]))
        assert "over the limit of 16 MiB" in chunked.text
        worker = server.replicas()[0]["pid"]
        with subprocess.Popen(
            ["sh", "-c", f"kill -STOP {worker}; echo; sleep 3; kill -CONT {worker}"], stdout=subprocess.PIPE
        ) as pause:
            pause.stdout.readline()
            started = time.monotonic()
            assert server.complete(max_tokens=1).status_code == 200 and time.monotonic() - started > 2


def test_unfinished_bodies_hold_only_so_much_memory_together():
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % (16 << 20)
    with serving("") as server:
        with contextlib.ExitStack() as senders:
            for _ in range(32):
                sender = senders.enter_context(socket.create_connection(server.address.split(":")))
                sender.sendall(head + b" " * ((16 << 20) - 1))
            wait_until(lambda: "too_many_bodies" in server.complete("a" * 100, max_tokens=1).text)
        wait_until(lambda: server.complete("a" * 100, max_tokens=1).status_code == 200)


def test_connections_past_the_limit_are_refused_but_probes_are_answered():
    with serving("max_connections = 3") as server:
        with server.unread_request(max_tokens=1), server.unread_request(max_tokens=1):
            refused = httpx.post(f"{server.url}/v1/completions", json=BODY, trust_env=False)
            assert (refused.status_code, refused.json()["error"]["code"]) == (429, "too_many_connections")
            assert httpx.get(f"{server.url}/ready", trust_env=False).status_code == 200
            assert server.metric("refused_requests_total", reason="too_many_connections") == 1
        wait_until(lambda: httpx.post(f"{server.url}/v1/completions", json=BODY, trust_env=False).is_success)


def test_a_client_that_connected_just_before_a_stop_is_still_answered():
    with serving("") as server, socket.create_connection(server.address.split(":")) as connection:
        server.status()  # by now it has been accepted
        server.terminate()
        wait_until(lambda: "finishing open requests" in server.log())
        connection.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
        assert b" 200 " in connection.recv(100)


def test_an_address_that_can_never_work_is_bad_input():
    assert_refused(run("serve", TINY, "--listen", "8080"), BAD_INPUT, "cannot listen on 8080")
