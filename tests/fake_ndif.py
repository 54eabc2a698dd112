"""A small stand-in for an NDIF server, on loopback. Run as a script, it is the process that holds the models."""

import email
import io
import json
import pickle
import subprocess
import sys
import threading
import traceback
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import zstandard


def packed(saved):
    import torch

    buffer = io.BytesIO()
    torch.save(saved, buffer)
    return zstandard.compress(buffer.getvalue())


def work():
    """Runs each job as a server does, where Tracelang cannot be imported."""
    sys.modules["tracelang"] = None
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    from nnsight.modeling.mixins.remotable import Remotable
    from nnsight.schema.request import RequestModel
    from nnsight.tracing.tracer import inc

    inc()  # `save` works only inside a trace
    load = cache(lambda key: Remotable.from_model_key(key, dispatch=True, device="cpu"))
    while sys.stdin.buffer.peek(1):
        envelope, body = pickle.load(sys.stdin.buffer)
        try:
            model = load(envelope["model_key"])
            model._remoteable_set_env(envelope["env"])
            tracer = RequestModel.deserialize(body, model._remoteable_persistent_objects(), envelope["compress"])
            tracer.execute(tracer.info.code)
            assert [name for name in sys.modules if name.startswith("tracelang.")] == []
            reply = packed({"reply": tracer.info.frame.f_locals["reply"]})
        except Exception:
            reply = traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


class Worker:
    def __init__(self):
        self.process = None

    def __call__(self, envelope, body):
        if self.process is None:
            self.process = subprocess.Popen([sys.executable, "-P", __file__], stdin=-1, stdout=-1, stderr=-3)
        pickle.dump((envelope, body), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def close(self):
        if self.process is not None:
            self.process.communicate()


class FakeServer(ThreadingHTTPServer):
    """`run` gives a job's result, or the text of its error. `script` holds answers to give first, one a request:
    an HTTP status with its JSON, "drop" to hang up, "silence" to wait until the client does, or None for the usual one."""

    def __init__(self, run):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.run, self.script, self.requests, self.jobs, self.result = run, [], [], [], None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, content = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append((self.path, self.headers.get("ndif-api-key")))
        answer = (server.script.pop(0) if server.script else None) or self.usual(content)
        if answer == "silence":
            self.rfile.read()
        elif answer != "drop":
            body = answer[1] if isinstance(answer[1], bytes) else json.dumps(answer[1]).encode()
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST

    def usual(self, content):
        server = self.server
        if self.path == "/request":
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + content)
            envelope, body = (part.get_payload(decode=True) for part in form.get_payload())
            server.jobs.append((json.loads(envelope), body))
            server.result = server.run(*server.jobs[-1])
            return 200, {"id": "1", "status": "RECEIVED"}
        if self.path == "/result":
            return 200, server.result
        if isinstance(server.result, str):
            return 200, {"id": "1", "status": "ERROR", "description": server.result}
        return 200, {"id": "1", "status": "COMPLETED", "data": f"{server.address}/result"}

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    work()
