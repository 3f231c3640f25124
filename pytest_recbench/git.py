"""Reading a git repository, without touching its checkout, index or stash."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_recbench.errors import RecbenchError

NOT_IN_SHALLOW_CLONE = (
    "is not in this shallow clone. Run `git fetch --unshallow`; with actions/checkout set "
    "`fetch-depth: 0`, on GitLab `GIT_DEPTH: 0`"
)
_TIMEOUT = 600.0
_SUBMODULE, _LINK = "160000", "120000"
_LARGEST_TEXT = 2**20
"""Diffs treat a file of more than this many bytes as binary."""
_SETTINGS = (
    *("core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false"),
    *("core.quotePath=false", f"core.bigFileThreshold={_LARGEST_TEXT}"),
)


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    # A git hook that runs pytest sets these, which would point every command at the hook's index.
    hidden = ("GIT_INDEX_FILE", "GIT_DIR", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RecbenchError(f"cannot run git {arguments[0]}: {error}") from None
    if done.returncode:
        raise RecbenchError(f"git {arguments[0]}: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def current_commit(folder: Path) -> str | None:
    """Return HEAD's short hash, with `-dirty` if tracked files changed. None if git cannot tell."""
    try:
        commit = _git(folder, "rev-parse", "--short=12", "HEAD")
        changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
    except RecbenchError:
        return None
    return f"{commit}-dirty" if changed else commit


def repository_root(folder: Path) -> Path:
    try:
        return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except RecbenchError as error:
        raise RecbenchError(f"pairing with a revision needs a git repository: {error}") from None


def _is_shallow(root: Path) -> bool:
    return _git(root, "rev-parse", "--is-shallow-repository") == "true"


def resolve(root: Path, revision: str) -> str:
    """Return the full hash of the commit that `revision` names."""
    try:
        return _git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except RecbenchError:
        pass
    if _is_shallow(root):
        raise RecbenchError(f"{revision!r} {NOT_IN_SHALLOW_CLONE}.")
    raise RecbenchError(f"git knows no commit {revision!r} in {root}. Check the name, or fetch it.")


def base_of(root: Path, name: str) -> str:
    """Return the commit that a change is compared with: for a branch its merge base with HEAD."""
    commit = resolve(root, name)
    full_name = _git(
        root, "rev-parse", "--symbolic-full-name", "--verify", "--end-of-options", name
    )
    if not full_name.startswith(("refs/heads/", "refs/remotes/")):
        return commit
    try:
        return _git(root, "merge-base", "HEAD", commit)
    except RecbenchError:
        if _is_shallow(root):
            raise RecbenchError(f"the merge base with {name} {NOT_IN_SHALLOW_CLONE}.") from None
        raise RecbenchError(
            f"HEAD and {name} have no commit in common. For its latest commit, write {name}~0"
        ) from None


def commits_between(root: Path, good: str, bad: str) -> list[tuple[str, str]]:
    """List (hash, subject) for the first-parent line from `good` to `bad`, both included."""
    old, new = resolve(root, good), resolve(root, bad)
    if old == new or _git(root, "rev-list", "-1", old, f"^{new}"):
        raise RecbenchError(f"{good} is not an earlier commit of {bad}; give the good one first")
    show = ("log", "--no-show-signature", "--format=%H %s")
    between = _git(root, *show, "--first-parent", "--ancestry-path", "--reverse", f"{old}..{new}")
    lines = [_git(root, *show, "-1", old), *(between or _git(root, *show, "-1", new)).split("\n")]
    return [line.partition(" ")[::2] for line in lines]


def messages_since(root: Path, commit: str) -> list[tuple[str, str]]:
    """List (hash, full message) for the commits that HEAD has and `commit` lacks."""
    log = _git(root, "log", "-z", "--no-show-signature", "--format=%H %B", f"{commit}..HEAD", "--")
    return [entry.partition(" ")[::2] for entry in log.split("\0") if entry]


def changed_since(root: Path, commit: str, folder: Path) -> dict[str, bytes]:
    """Return the contents at `commit` of each file in `folder` changed or removed since."""
    options = ("--name-only", "-z", "--no-renames", "--diff-filter=MD")
    names = _git(root, "diff", *options, commit, "--", f":(literal){folder.relative_to(root)}")
    return {name: read(root, commit, root / name) for name in filter(None, names.split("\0"))}


def read(root: Path, commit: str, path: Path) -> bytes:
    """Return a file as the commit has it."""
    return os.fsencode(_git(root, "cat-file", "blob", f"{commit}:{path.relative_to(root)}"))


@dataclass(frozen=True)
class Commit:
    id: str
    parents: list[str]
    is_cut_off: bool
    """Whether a shallow clone ends here, so the changes that it shows may be from older commits."""


def history(root: Path, path: Path, start: str = "HEAD") -> list[Commit]:
    """List the first-parent commits from `start` back that changed a file or a folder."""
    if not _git(root, "rev-list", "-1", "--ignore-missing", start):
        return []
    shallow = _is_shallow(root)
    options = ("--first-parent", "--no-show-signature", "--no-follow", "--format=%H %P", start)
    lines = _git(root, "log", *options, "--", f":(literal){path.relative_to(root)}").splitlines()
    commits = map(str.split, lines)
    return [Commit(id_, parents, shallow and not parents) for id_, *parents in commits]


def moved_json_files(root: Path, old: str, new: str) -> dict[Path, Path]:
    """Map the new path of each JSON file that was moved between two commits to its old path."""
    options = ("--name-status", "-z", "--find-renames", "--diff-filter=R", "--no-relative")
    fields = _git(root, "diff", *options, old, new, "--", "*.json").split("\0")
    return {root / now: root / was for was, now in zip(fields[1::3], fields[2::3], strict=True)}


def differences(root: Path, old: str, new: str | None) -> tuple[list[str], list[str], list[str]]:
    """Return the changed or added, the removed, and the untracked files of `new` against `old`.

    If `new` is None it is the working tree. Only that has untracked files.
    """
    options = ("--name-status", "-z", "--no-renames", "--no-relative", "--ignore-submodules=none")
    fields = _git(root, "diff", *options, old, *filter(None, [new]), "--").split("\0")
    changes = list(zip(fields[::2], fields[1::2], strict=False))
    others = "" if new else _git(root, "ls-files", "-z", "--others", "--exclude-standard")
    return (
        [name for status, name in changes if status != "D"],
        [name for status, name in changes if status == "D"],
        list(filter(None, others.split("\0"))),
    )


@dataclass(frozen=True)
class FileChange:
    path: str
    old_path: str
    lines: Sequence[str] = ()
    """The whole file as a diff, each line prefixed by ` `, `-` or `+`. Empty if not a text file."""


def file_changes(root: Path, old: str, new: str | None) -> list[FileChange]:
    """List the tracked files whose contents `new`, or else the working tree, has changed."""
    diff = ["diff", "--find-renames", "--no-relative", "--ignore-submodules=none", "--no-color"]
    ends = [old, *filter(None, [new]), "--"]
    plain = ("--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
    text = _git(root, *diff, *plain, "--diff-filter=MR", f"--unified={_LARGEST_TEXT}", *ends)
    patches = dict(one.partition("\n")[::2] for one in f"\n{text}".split("\ndiff --git ")[1:])
    fields, found = iter(_git(root, *diff, "--raw", "-z", *ends).split("\0")), []
    while status := next(fields, ""):
        was = next(fields)
        path = next(fields) if status.split()[-1].startswith("R") else was
        patch = patches.get(f"a/{was} b/{path}", "") if status.startswith(":100") else ""
        body = patch.partition("\n@@")[2].split("\n")[1:]
        if not status.endswith("R100"):
            found.append(FileChange(path, was, [one for one in body if not one.startswith("\\")]))
    return found


def tracks(root: Path, folder: Path) -> bool:
    """Tell whether any commit up to HEAD has a file in the folder."""
    path = f":(literal){folder.relative_to(root)}"
    return bool(_git(root, "rev-list", "-1", "--ignore-missing", "HEAD", "--", path))


def tracked(root: Path) -> list[str]:
    """List the files in the index, also within submodules."""
    return list(filter(None, _git(root, "ls-files", "-z", "--recurse-submodules").split("\0")))


def export(root: Path, commit: str, target: Path) -> None:
    """Write the commit's files to `target`, through an index of its own.

    `git archive` would leave out files marked export-ignore, which tests often are.
    """
    target.mkdir(parents=True, exist_ok=True)
    index = target.with_name(f".{target.name}.index")
    _git(root, "read-tree", commit, index=index)
    _git(root, "checkout-index", "--all", f"--prefix={target}/", index=index)
    index.unlink()
    for line in filter(None, _git(root, "ls-tree", "-r", "-z", commit).split("\0")):
        (_, kind, revision), path = line.partition("\t")[0].split(), line.partition("\t")[2]
        if kind == "commit" and (root / path / ".git").exists():
            export(root / path, resolve(root / path, revision), target / path)


def lay_over(root: Path, target: Path, files: Sequence[str], folders: Sequence[str]) -> None:
    """Copy `files` from the working tree into the export at `target`.

    Files within `folders` are copied too, but only those that the export lacks.
    """
    if not files:
        return
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--")
    paths = [f":(literal){folder}" for folder in folders]
    listed = _git(root, *listing, *paths).split("\0") if folders else []
    for name in {*files, *(name for name in listed if name and not os.path.lexists(target / name))}:
        copy = target / name
        # Through a link, the copy would land outside the export.
        if (root / name).is_file() and copy.parent.resolve().is_relative_to(target):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)
            shutil.copy(root / name, copy)


def ignored(root: Path) -> list[str]:
    """List the files and whole folders that git ignores, also within submodules."""
    arguments = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    names = list(filter(None, _git(root, *arguments).split("\0")))
    for path in _tracked(root, _SUBMODULE):
        if (root / path / ".git").exists():
            names += [f"{path}/{name}" for name in ignored(root / path)]
    return names


def untracked(root: Path) -> list[str]:
    """List the files and whole folders that git neither tracks nor ignores."""
    arguments = ("ls-files", "-z", "--others", "--exclude-standard", "--directory")
    return list(filter(None, _git(root, *arguments).split("\0")))


def links(root: Path) -> list[Path]:
    """List the symbolic links that git tracks."""
    return [root / path for path in _tracked(root, _LINK)]


def _tracked(root: Path, mode: str) -> list[str]:
    lines = _git(root, "ls-files", "-z", "--stage").split("\0")
    return [line.partition("\t")[2] for line in lines if line.startswith(mode)]
