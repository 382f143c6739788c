"""Poses as a llama-server, and passes chats on to a real server. It can dawdle, and drop all calls but the first.

    runtime_proxy.py URL FOLDER DELAY keep|drop [llama-server's flags]

Answers are kept in FOLDER, so that only the delay sets its speed.
"""

import hashlib
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

URL, FOLDER, DELAY, CALLS, *FLAGS = sys.argv[1:]
KNOWN = "model host port threads ctx-size no-mmap api-key-file batch-size ubatch-size chat-template-file"


def chunks(body):
    asked = {name: body[name] for name in ("messages", "tools", "max_tokens") if name in body}
    asked = json.dumps({**asked, "temperature": 0, "stream": True}).encode()
    kept = Path(FOLDER) / hashlib.sha256(asked).hexdigest()
    if not kept.exists():
        with urlopen(
            Request(f"{URL}/v1/chat/completions", asked, {"content-type": "application/json"})
        ) as answer:
            kept.write_bytes(answer.read())
    return [json.loads(line[6:]) for line in kept.read_text().splitlines() if line.startswith("data: {")]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        answer = chunks(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        time.sleep(float(DELAY))
        self.do_GET()
        for chunk in answer:
            calls = chunk["choices"][0]["delta"].get("tool_calls", [])
            if CALLS == "keep" or all(call["index"] == 0 for call in calls):
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


if "--port" in FLAGS:
    ThreadingHTTPServer(("127.0.0.1", int(FLAGS[FLAGS.index("--port") + 1])), Handler).serve_forever()
print(*(f"--{flag}" for flag in KNOWN.split()), "version: proxy", sep="\n")
