"""Runs the examples of README.md and docs/*.md, as a reader would.

- Each `python` block is a script of its own. One that begins `# name.py` is instead saved under
  that name, for the page's commands.
- A page's `nkilib` commands run in order, in one empty folder. In a `console` block, they must
  print what the page shows. A `make` command must name real targets.
- The comment `# needs a device` (or the SDK, a checkout, a download, a long run) exempts a block or
  a command, which is then only parsed. NKILIB_EXAMPLES_HAVE="a download,a long run" runs those too.
"""

import ast
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nkilib.cli.main import COMMANDS, main
from simulator_tests.docs.examples import NEEDS, Command, Script, find_examples
from simulator_tests.integrations.ranks import LOOPBACK_ONLY

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLES = {name: find_examples(path.read_text("utf-8")) for name, path in PAGES.items()}
HAVE = {None, *os.environ.get("NKILIB_EXAMPLES_HAVE", "").split(",")}
TIMEOUT_S = 1800
HINT = f"Mend the example, or give it the comment `# needs` and one of {NEEDS}"


def of_kind(kind, examples):
    return [example for example in examples if isinstance(example, kind)]


def run_python(words, example, folder, variables):
    environment = os.environ | LOOPBACK_ONLY | {"PYTHONPATH": str(ROOT)} | variables
    if example.needs is None:  # so that it cannot pass thanks to a model that this machine holds
        environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "models")}
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT_S}
    return subprocess.run([sys.executable, *words], cwd=folder, env=environment, **options)


def check_script(script, folder):
    tree = ast.parse(script.text)
    if script.needs in HAVE and not script.file_name:
        (folder / "example.py").write_text(script.text, "utf-8")
        result = run_python(["example.py"], script, folder, {})
        assert result.returncode == 0, result.stderr + HINT
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            statement = ast.unparse(node)
            if re.match(r"\w+ nkilib\b", statement):
                exec(statement, {})


def check_commands(examples, folder):
    commands = of_kind(Command, examples)
    for script in of_kind(Script, examples):
        if script.file_name:
            assert any(script.file_name in c.text for c in commands), f"{script} is never used"
            (folder / script.file_name).write_text(script.text, "utf-8")
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for command in commands:
        for _, words in command.calls("make"):
            assert {word for word in words if "=" not in word} <= set(targets), command
        for variables, words in command.calls("nkilib"):
            if command.needs not in HAVE:
                parse_only(words)
                continue
            result = run_python(["-m", "nkilib", *words], command, folder, variables)
            if command.output:
                assert result.stdout + result.stderr == command.output, command
            else:
                assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}{HINT}"


def parse_only(words):
    """Put a command through the real parser, with nothing behind it."""
    assert words[0] in COMMANDS, f"nkilib has no command {words[0]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.import_module(f"nkilib.cli.{words[0]}"), "run", lambda _: 0)
        try:
            main(words)
        except SystemExit as stop:
            assert not stop.code, f"nkilib refuses {words}"


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(script, id=f"{page}:{script.line}")
        for page, examples in EXAMPLES.items()
        for script in of_kind(Script, examples)
    ],
)
def test_python_block(script, tmp_path):
    check_script(script, tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page, examples in EXAMPLES.items()
        if any(isinstance(each, Command) or each.file_name for each in examples)
    ],
)
def test_commands(page, tmp_path):
    check_commands(EXAMPLES[page], tmp_path)


def test_no_block_is_overlooked():
    for name, path in PAGES.items():
        assert len(of_kind(Script, EXAMPLES[name])) == path.read_text("utf-8").count("```python")
    assert of_kind(Script, EXAMPLES["README.md"]) and of_kind(Command, EXAMPLES["README.md"])


@pytest.mark.parametrize(
    ("language", "body"),
    [
        ("python", "assert 1 + 1 == 3"),
        ("python", "# needs a device\nfrom nkilib.layers import Absent"),
        ("python", "# needs a device\nprint("),
        ("python", "# needs luck\nprint()"),
        ("python", "# unused.py\nprint()"),
        ("py", "print()"),
        ("sh", "nkilib check absent.py"),
        ("sh", "cd . && NKI_SIMULATOR=1 python -m nkilib doctor \\\n  --absent  # needs the SDK"),
        ("sh", "make absent ARGS=x"),
        ("console", "$ nkilib --version\nsomething else"),
    ],
)
def test_a_broken_example_is_caught(language, body, tmp_path):
    with pytest.raises((AssertionError, ImportError, SyntaxError)):
        examples = find_examples(f"```{language}\n{body}\n```\n")
        for script in of_kind(Script, examples):
            check_script(script, tmp_path)
        check_commands(examples, tmp_path)
