"""Each thing that varies has one owner. `lint-imports` checks the direction of imports."""

import ast
import re

import pytest

from tests import helpers

PACKAGE = helpers.ROOT / "kdjax"
# Who may not say what, and where that is said instead.
RULES = {
    "the platform": (
        r"default_backend|\.platform\b|cuda|backends\.cpu|mallopt"
        r"|'(cpu|gpu|tpu)'(?!, torch\.float32|, weights_only)",  # bar PyTorch's copies
        "**",
        ("backends",),
    ),
    "classes": (
        r"(?i)accuracy|classes|class_|classif|macro_f1|argmax\(-1\)|multilabel|regression",
        ("training", "reporting", "runs"),
        ("runs/version1.py",),
    ),
    "kinds of input": (
        r"\.kind\s*(==|!=|in)\s*\(?[\"'](pixels|numbers|tokens)|\b(Pixels|Numbers|Tokens)\b",
        ("training", "reporting", "runs", "teachers", "models"),
        ("runs/version1.py",),
    ),
    "architectures": (
        r"(?i)resnet\d|mobilenet|\bwrn|[\"']mlp[\"']",
        ("training", "reporting", "runs", "teachers", "data", "cli", "backends"),
        (),
    ),
    "hidden state": (r"contextvars", "**", ()),
}


def code_of(file):
    """Without comments and docstrings."""
    tree = ast.parse(file.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree).replace("dataclasses", "")


@pytest.mark.parametrize("rule", RULES)
def test_only_its_owner_knows_of(rule):
    pattern, where, allowed = RULES[rule]
    files = [
        file
        for part in ([""] if where == "**" else where)
        for file in (PACKAGE / part).rglob("*.py")
    ]
    found = {
        (name, match[0])
        for file in files
        if not (name := file.relative_to(PACKAGE).as_posix()).startswith(allowed)
        for match in re.finditer(pattern, code_of(file))
    }
    # That one is in the name of a config key.
    assert found - {("runs/workdir.py", "accuracy")} == set()
    assert len(files) > 20


def test_no_two_classes_share_a_name():
    files = [file for file in PACKAGE.rglob("*.py") if file.stem != "__init__"]
    classes = [
        node.name
        for file in files
        for node in ast.parse(file.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef)
    ]
    assert {name for name in classes if classes.count(name) > 1} == set()
