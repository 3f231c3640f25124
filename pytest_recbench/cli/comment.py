"""`recbench comment`: one comment on a GitHub pull request, rewritten by every run."""

import json
import os
import re
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path
from typing import Any

from pytest_recbench.errors import RecbenchError

_TIMEOUT = 30.0
_PAGE = 100
_MAX_PAGES = 50


def run(markdown: Path, pull_request: int, name: str) -> int:
    try:
        text = markdown.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise RecbenchError(f"cannot read {markdown}: {error}") from None
    label = re.sub(r"\W+", "_", name)
    marker = f"<!-- recbench:{label} -->"
    comment = {"body": f"{marker}\n{text}"}
    if existing := _find(pull_request, marker):
        _request("PATCH", f"issues/comments/{existing}", comment)
    else:
        _request("POST", f"issues/{pull_request}/comments", comment)
    print(f"{'updated the' if existing else 'wrote a'} comment on pull request {pull_request}")
    return 0


def _find(pull_request: int, marker: str) -> int | None:
    for page in range(1, _MAX_PAGES + 1):
        comments = _request("GET", f"issues/{pull_request}/comments?per_page={_PAGE}&page={page}")
        for comment in comments:
            # A person who copies the comment copies its marker too, and that must not be edited.
            by_a_bot = (comment.get("user") or {}).get("type") == "Bot"
            if by_a_bot and (comment.get("body") or "").startswith(marker):
                return int(comment["id"])
        if len(comments) < _PAGE:
            break
    return None


def _request(method: str, path: str, body: object = None) -> Any:
    api, repository, token = map(_variable, ("GITHUB_API_URL", "GITHUB_REPOSITORY", "GITHUB_TOKEN"))
    request = urllib.request.Request(
        f"{api}/repos/{repository}/{path}",
        data=None if body is None else json.dumps(body).encode(),
        headers={"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
        method=method,
    )
    request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        problem = f"GitHub answered {error.code} ({error.reason}) to {method} {path}"
        if error.code == HTTPStatus.FORBIDDEN:
            problem += (
                ". The job needs the permission `pull-requests: write`, which a fork's pull "
                "request does not get"
            )
        raise RecbenchError(problem) from None
    except (OSError, ValueError) as error:
        raise RecbenchError(f"no answer from {api}: {error}") from None


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise RecbenchError(f"{name} is not set; this command is for a GitHub Actions job")
    return value
