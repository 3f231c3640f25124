"""As much of GitHub as the action needs: a runner for its shell steps, and the API for comments."""

import http.server
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import yaml

ROOT = Path(__file__).parents[2]


class Api(http.server.ThreadingHTTPServer):
    """The comments of all pull requests, served on loopback."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.comments = []
        self.read_only = False
        self.variables = {
            "GITHUB_API_URL": f"http://127.0.0.1:{self.server_port}",
            "GITHUB_REPOSITORY": "acme/shop",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add(self, pull_request, body, author="Bot"):
        comment = {"id": len(self.comments) + 1, "pull": pull_request, "body": body}
        self.comments.append({**comment, "user": {"type": author}})

    def bodies(self, pull_request):
        return [one["body"] for one in self.comments if one["pull"] == pull_request]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        query = {name: int(one) for name, (one,) in parse_qs(urlsplit(self.path).query).items()}
        found = [one for one in self.server.comments if one["pull"] == self._number()]
        self._answer(found[(query["page"] - 1) * query["per_page"] :][: query["per_page"]])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["body"]
        if self.server.read_only or self.headers["Authorization"] != "Bearer token":
            return self.send_error(403)
        if self.command == "PATCH":
            self.server.comments[self._number() - 1]["body"] = body
        else:
            self.server.add(self._number(), body)
        return self._answer({})

    do_PATCH = do_POST

    def _number(self):
        return int(re.match(r"/repos/acme/shop/issues/(?:comments/)?(\d+)", self.path)[1])

    def _answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


def run_action(checkout, environment, inputs, context):
    """Runs the action's shell steps as a runner would. Returns whether all of them passed.

    The steps' outputs are added to the `context`.
    """
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    defaults = {name: one["default"] for name, one in action["inputs"].items()}
    context |= {f"inputs.{name}": value for name, value in (defaults | inputs).items()}
    outputs, paths = (Path(environment["RUNNER_TEMP"], name) for name in ("outputs", "paths"))
    paths.write_text(f"{Path(sys.executable).parent}\n")
    files = {"GITHUB_ACTION_PATH": ROOT, "GITHUB_OUTPUT": outputs, "GITHUB_PATH": paths}
    passed = True
    for step in action["runs"]["steps"]:
        if "run" in step and (passed or "!cancelled()" in step.get("if", "")):
            outputs.write_text("")
            own = {name: _evaluate(text, context) for name, text in step["env"].items()}
            own["PATH"] = ":".join([*paths.read_text().splitlines()[::-1], environment["PATH"]])
            command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
            done = subprocess.run(command, cwd=checkout, env=environment | files | own, timeout=600)
            passed &= done.returncode == 0
            for name, value in re.findall("(.*?)=(.*)", outputs.read_text()):
                context[f"steps.{step['id']}.outputs.{name}"] = value
    return passed


def _evaluate(expression, context):
    names = expression.removeprefix("${{").removesuffix("}}").split("||")
    return next(filter(None, (context.get(name.strip()) for name in names)), "")
