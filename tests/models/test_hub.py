"""Fetching a checkpoint with the hub's real client, from a server of the test's own."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

pytest.importorskip("huggingface_hub", reason="it is in the models extra")

LOAD = "from tensorweld.models import LanguageModel; model = LanguageModel('owner/tiny')\n"
USE = LOAD + "print(model.stop_tokens, model.decode(model.encode('hi', chat=True)))"
CONFIG_ONLY = "import huggingface_hub as hub; hub.hf_hub_download('owner/tiny', 'config.json')\n"
RIGHT = "{7} user: hi;assistant:\n"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        path = self.server.folder / self.path.rpartition("/")[2]
        body = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if body else 404)
        if body or not self.server.terse:
            self.send_header("X-Repo-Commit", "c0ffee0123" * 4)
        if not (body or self.server.terse):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoint, tokeniser, tmp_path):
    """Serves a sharded checkpoint. A `terse` server is a mirror whose 404s give no reason."""
    weights = checkpoint()
    (tmp_path / "model.safetensors").rename(tmp_path / "part.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "part.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.asked, server.terse = tmp_path, [], False

    def run(script, **more):
        usual = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=usual | own | more, capture_output=True, text=True)

    server.run = run
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_partial_cache_is_completed_and_then_enough(hub):
    assert hub.run(CONFIG_ONLY + LOAD + "print(model.stop_tokens)").stdout == "{7}\n"
    hub.asked.clear()
    assert hub.run(USE).stdout == RIGHT
    assert not hub.asked


def test_a_mirror_that_gives_no_reasons(hub):
    hub.terse = True
    online, offline = hub.run(USE), hub.run(USE, HF_HUB_OFFLINE="1")
    assert online.stdout == offline.stdout == RIGHT
    assert "taken to have no" not in online.stderr
    assert "taken to have no chat_template.jinja" in offline.stderr


def test_what_cannot_be_fetched_is_named(hub):
    hub.run(CONFIG_ONLY)
    errors = hub.run(LOAD, HF_HUB_OFFLINE="1").stderr
    assert "taken to have no generation_config.json" in errors
    assert "its model.safetensors could not be fetched" in errors
