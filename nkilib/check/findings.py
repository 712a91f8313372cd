"""What the checker reports."""

from dataclasses import dataclass
from pathlib import Path

# P1 to P10 are the Python rules of docs/rules.md. API is a name or keyword that the version lacks.
# REF is a name that leads to no source, so that what it does cannot be checked.
RULES = ("P1", "P2", "P3", "P4", "P5", "P6", "P7", "P8", "P9", "P10", "API", "REF")
# The rules that describe the parser's subset, and so do not bind a version that traces Python.
PARSER_RULES = ("P1", "P2", "P3", "P4", "P6", "P10")


@dataclass(frozen=True, order=True)
class Finding:
    """One construct that the compiler refuses, or is not known to accept."""

    path: Path
    line: int
    rule: str
    message: str

    def __str__(self) -> str:
        return f"{display_path(self.path)}:{self.line}: {self.rule} {self.message}"


@dataclass(frozen=True)
class Report:
    """The findings, in file and line order, and how much code was walked to get them."""

    findings: tuple[Finding, ...]
    kernels: tuple[str, ...]
    function_count: int
    nki: str = "0.6"  # the version that was checked against


def display_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
