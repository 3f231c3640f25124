"""Turning the corpus's `BAD` switches into a real diff, among harmless hunks."""

import ast
import difflib
import re

SHARED = ("shop", "tower", "common")
MARK = "  # harmless"
"""Ends the lines of harmless hunks. The plugin ignores comments when it ranks hunks."""
LEAST_HARMLESS = 10


def write_base(project, case_files):
    """Write the cases and the shared modules without the change. Returns their text with it."""
    changed = {}
    for name in {*case_files, *(f"{module}.py" for module in SHARED)}:
        path = project / name
        good, changed[path] = versions(path.read_text(), is_case=name in case_files)
        path.write_text(good)
    return changed


def versions(source, is_case):
    """Return a file before and after the change."""
    good, bad = (ast.unparse(_Folding(on).visit(ast.parse(source))) for on in (False, True))
    if is_case and not re.search(rf"^(from|import) ({'|'.join(SHARED)})\b", source, re.MULTILINE):
        good, bad = (f"{text}\n\nimport tower" for text in (good, bad))
    edited, hunks = _with_harmless_hunks(good.split("\n"), bad.split("\n"))
    if not is_case and hunks < LEAST_HARMLESS:
        raise ValueError(f"a shared module has room for only {hunks} harmless hunks")
    return good + "\n", "\n".join(edited) + "\n"


def is_guilty(culprit, case):
    return culprit["path"] == str(case.file) and MARK not in "".join(culprit["diff"])


class _Folding(ast.NodeTransformer):
    """Leaves the code that runs for one value of `BAD`, as its author would have written it."""

    def __init__(self, bad):
        self.bad = bad

    def visit_ImportFrom(self, node):
        return None if node.module == "switch" else node

    def visit_Name(self, node):
        return ast.Constant(self.bad) if node.id == "BAD" else node

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        return ast.Constant(not node.operand.value) if _is_known(node.operand) else node

    def visit_BoolOp(self, node):
        self.generic_visit(node)
        decisive = isinstance(node.op, ast.Or)
        if any(_is_known(one) and one.value == decisive for one in node.values):
            return ast.Constant(decisive)
        node.values = [one for one in node.values if not _is_known(one)]
        return node if node.values[1:] else node.values[0]

    def visit_If(self, node):
        self.generic_visit(node)
        if not _is_known(node.test):
            return node
        return node.body if node.test.value else node.orelse

    visit_IfExp = visit_If

    def generic_visit(self, node):
        super().generic_visit(node)
        if isinstance(node, ast.stmt) and isinstance(body := getattr(node, "body", None), list):
            last = (n for n, one in enumerate(body, start=1) if isinstance(one, ast.Return))
            node.body = body[: next(last, len(body))] or [ast.Pass()]
        return node


def _is_known(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, bool)


def _with_harmless_hunks(good, bad):
    """Edit lines that touch neither the change nor each other. Returns them, and the hunks."""
    free = set()
    for _, start, size in difflib.SequenceMatcher(None, good, bad, False).get_matching_blocks():
        free |= set(range(start + 1, start + size - 1))
    edited, constants, hunks = [], [], 0
    unannotatable = "".join(line for line in bad if re.match(r"\s*(nonlocal|global) ", line))
    scope = ""
    for number, line in enumerate(bad):
        if re.match(r"\s*(def|class) |\S", line):
            scope = line.lstrip()
        new = number in free and len(line) < 150 and _edit(line, scope, unannotatable, constants)
        if new:
            free.discard(number + 1)
            hunks += 1
        edited += new or [line]
    imports = next(n for n, line in enumerate(edited) if re.match(r"import |from \S+ import", line))
    return [*edited[:imports], *constants, *edited[imports:]], hunks + len(constants)


def _edit(line, scope, unannotatable, constants):
    """Return a line as a tidy-minded author might rewrite it, if there is a way."""
    indent, code = line[: len(line) - len(line.lstrip())], line.lstrip()
    if scope.startswith("class "):  # An annotation would make a dataclass's field.
        return None
    if not constants and (number := re.search(r"(?<=[(= ])\d+(?=[,)])", code)) and indent:
        constants.append(f"EXTRACTED = {number[0]}{MARK}")
        return [f"{indent}{code[: number.start()]}EXTRACTED{code[number.end() :]}{MARK}"]
    if code.startswith("def "):
        return [line, f"{indent}    'Do what the name says.'{MARK}"]
    if code.startswith("return "):
        return [f"{indent}result = {code[7:]}{MARK}", f"{indent}return result{MARK}"]
    if (name := re.match(r"([\w.]+) = (?![\w.]+ = )", code)) and name[1] not in unannotatable:
        return [f"{indent}{name[1]}: object = {code[name.end() :]}{MARK}"]
    return None
