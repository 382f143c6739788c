"""Real proxies, on the shipped configs."""

import contextlib
import socket

from served import free_port, running

from daemon import ROOT


def shipped(name, replacements):
    text = (ROOT / "deploy" / name).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


@contextlib.contextmanager
def nginx(backend, folder):
    """Gives its address."""
    port = free_port()
    site = shipped("nginx/numaserve.conf", {"127.0.0.1:8080": backend, "127.0.0.1:8000": f"127.0.0.1:{port}"})
    folders = "".join(
        f"{kind}_temp_path {folder};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    )
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {folders}\n{site} }}"
    (file := folder / "nginx.conf").write_text(main)

    def listens():
        socket.create_connection(("127.0.0.1", port)).close()
        return True

    with running(["/usr/sbin/nginx", "-e", "stderr", "-c", file], listens):
        yield f"127.0.0.1:{port}"
