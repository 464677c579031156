"""What a user is told when the hub refuses, against a stand-in for it on loopback."""

import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from testbed.server import BULKHEAD


class Refusing(BaseHTTPRequestHandler):
    """The repository's name is the hub's error code."""

    def do_GET(self):
        code = next((code for code in ("GatedRepo", "RevisionNotFound") if code in self.path), "RepoNotFound")
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("GatedRepo", "accept its terms"),
        ("RepoNotFound", "a private one needs HF_TOKEN"),
        ("RevisionNotFound", "no such branch"),
    ],
)
def test_a_refusal_says_what_to_do(tmp_path, name, said):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        run = subprocess.run(
            [*BULKHEAD, "download", f"--model-id=org/{name}"],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        hub.shutdown()
    assert (run.returncode, said in run.stderr) == (1, True), run.stderr
