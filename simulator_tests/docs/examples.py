"""Finds the examples in a Markdown page."""

import re
import shlex
import textwrap
from dataclasses import dataclass

NEEDS = ("a device", "the SDK", "a checkout", "a download", "a long run")
_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_SHELLS = ("sh", "bash", "shell", "console")
_NOT_CODE = ("text", "json")


@dataclass(frozen=True)
class Example:
    line: int
    text: str

    @property
    def needs(self):
        """What a comment says that it needs and a test lacks; None if it runs anywhere."""
        mark = re.search(r"(?:^|\s)# needs (.*)", self.text)
        if mark is None:
            return None
        known = [need for need in NEEDS if mark[1].startswith(need)]
        assert known, f"line {self.line}: `# needs` takes one of {NEEDS}"
        return known[0]


@dataclass(frozen=True)
class Script(Example):
    @property
    def file_name(self):
        """The name in its first line, if it is a file for the page's commands to use."""
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named and named[1]


@dataclass(frozen=True)
class Command(Example):
    output: str = ""  # what a transcript shows after it

    def calls(self, program):
        """The variables and arguments of each call of `program` in this line."""
        lexer = shlex.shlex(self.text, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        variables, words = {}, []
        for word in [*lexer, ";"]:
            if word and not word.strip(lexer.punctuation_chars):
                words = ["nkilib", *words[3:]] if words[1:3] == ["-m", "nkilib"] else words
                if words[:1] == [program]:
                    yield variables, words[1:]
                variables, words = {}, []
            elif not words and (setting := re.fullmatch(r"(\w+)=(.*)", word)):
                variables[setting[1]] = setting[2]
            else:
                words.append(word)


def find_examples(page):
    """A page's Python blocks and shell commands, in order."""
    found = []
    for fence in _FENCE.finditer(page):
        language, body = fence[2], textwrap.dedent(fence[3])
        line = page.count("\n", 0, fence.start()) + 2
        if language == "python":
            found.append(Script(line, body))
        elif language in _SHELLS:
            found += _commands(line, body, is_transcript=language == "console")
        else:
            known = ("python", *_SHELLS, *_NOT_CODE)
            assert language in known, f"line {line}: the block's language must be one of {known}"
    return found


def _commands(first_line, body, is_transcript):
    continued = r"((?:.*\\\n)*.+)\n"
    pattern = rf"^\$ {continued}((?:(?!\$ ).*\n)*)" if is_transcript else rf"^{continued}()"
    for match in re.finditer(pattern, body, re.MULTILINE):
        line = first_line + body.count("\n", 0, match.start())
        yield Command(line, match[1].replace("\\\n", ""), match[2])
