"""Moto's S3 on loopback, in a process of its own. It counts requests, and fails them if asked."""

import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

SECRET = "secret-of-the-tests"
CODES = {403: "InvalidAccessKeyId", 500: "InternalError", 501: "NotImplemented", 503: "SlowDown"}


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def _ask(self, method, path, body=b""):
        request = Request(f"{self.url}/{path}", body, {"Content-Type": "text/plain"}, method=method)
        with build_opener(ProxyHandler({})).open(request) as reply:
            return reply.read()

    def new_bucket(self):
        self._ask("PUT", name := uuid.uuid4().hex)
        return f"s3://{name}"

    def behave(self, **rules):
        """Returns the requests since the last call, by kind.

        `delay` is seconds for each. `faults` are statuses, "drop" or "pause" (for 2 s), given out
        in turn to every `every`th request that matches `only`, `most` times at most.
        `unconditional` ignores If-None-Match. `count_keys` also counts them by access key.
        """
        return Counter(json.loads(self._ask("POST", "_rules", json.dumps(rules).encode())))


@contextmanager
def serving():
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE) as process:
        try:
            yield Server(int(process.stdout.readline()))
        finally:
            process.kill()


def _serve():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    moto, rules, counts, one_at_a_time = create_backend_app("s3"), {}, Counter(), threading.Lock()

    def app(environ, respond):
        method, path, query = (environ[k] for k in ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING"))
        if path == "/_rules":
            rules.clear()
            rules.update(json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))))
            respond("200 OK", [])
            reply = json.dumps(counts).encode()
            counts.clear()
            return [reply]
        kind = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else method
        kind = "LIST" if "list-type" in query else kind
        time.sleep(rules.get("delay", 0))
        with one_at_a_time:  # Moto's conditional put is not atomic.
            counts[kind] += 1
            if rules.get("count_keys"):
                counts[re.search(r"Credential=([^/]+)", environ["HTTP_AUTHORIZATION"])[1]] += 1
            if rules.get("unconditional"):
                environ.pop("HTTP_IF_NONE_MATCH", None)
            name = f"{kind} {path}" + " if absent" * ("HTTP_IF_NONE_MATCH" in environ)
            faults = rules.get("faults") if counts["failed"] != rules.get("most") else None
            if faults and re.search(rules.get("only", ""), name):
                turn = rules["turn"] = rules.get("turn", 0) + 1
                if turn % rules.get("every", 1) == 0:
                    counts["failed"] += 1
                    if (fault := faults[counts["failed"] % len(faults)]) != "pause":
                        return fail(fault, environ, respond)
                    one_at_a_time.release()
                    time.sleep(2)
                    one_at_a_time.acquire()
            return list(moto(environ, respond))

    def fail(fault, environ, respond):
        if fault == "lose":  # It is carried out, but the client hears otherwise.
            list(moto(environ, lambda *_: None))
            fault = 500
        if fault == "drop":
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        respond(f"{500 if fault == 'drop' else fault} No", [])
        return [f"<Error><Code>{CODES.get(fault)}</Code><Key>{SECRET}</Key></Error>".encode()]

    logging.disable(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    os.environ["MOTO_DISABLE_GLOBAL_CORS"] = "true"
    sys.path.pop(0)
    _serve()
