"""The command line's frame: dispatch, lazy imports, and errors as one line."""

import sys
import types

import pytest

from nkilib.cli import main as cli
from nkilib.errors import ConfigError
from simulator_tests.package.mock_sdk import ROOT, run


@pytest.fixture
def command(monkeypatch):
    module = types.ModuleType("nkilib.cli.demo")
    module.add_arguments = lambda parser: parser.add_argument("--status", type=int)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(cli.COMMANDS, "demo", "a command for tests")
    return module


def _raising(error):
    def raise_it(args):
        raise error

    return raise_it


def test_exit_status_is_the_commands(command):
    command.run = lambda args: args.status
    assert cli.main(["demo", "--status", "3"]) == 3


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ConfigError("window is -1;\n  use 0 or more"), "window is -1; use 0 or more"),
        (AssertionError("d_head is 48"), "d_head is 48"),
        (FileNotFoundError(2, "No such file", "a.json"), "a.json: No such file"),
        (AssertionError(), "AssertionError; set NKILIB_TRACEBACK=1 to see where"),
    ],
)
def test_a_refusal_is_one_line(command, capsys, error, message):
    command.run = _raising(error)
    assert cli.main(["demo"]) == 1
    assert capsys.readouterr().err == f"nkilib: error: {message}\n"


def test_bugs_and_requested_tracebacks_are_not_swallowed(command, monkeypatch):
    command.run = _raising(KeyError("bug"))
    with pytest.raises(KeyError):
        cli.main(["demo"])
    command.run = _raising(ConfigError("refused"))
    monkeypatch.setenv("NKILIB_TRACEBACK", "1")
    with pytest.raises(ConfigError):
        cli.main(["demo"])


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_listed_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    assert f"usage: nkilib {name}" in capsys.readouterr().out


def test_no_arguments_lists_the_commands_without_importing_them():
    done = run(sys.executable, "-X", "importtime", "-m", "nkilib", cwd=ROOT)
    assert all(name in done.stdout for name in cli.COMMANDS)
    assert "nkilib.errors" in done.stderr
    assert "numpy" not in done.stderr
