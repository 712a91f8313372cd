"""Reading the text and JSON files that users name, however their editor saved them."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nkilib._host.files import write_file
from nkilib.errors import ConfigError

_LIMIT_BYTES = 2**24  # far above any config, and far below the weights that lie beside one
_TOKENIZER_LIMIT_BYTES = 2**28


def read_text(path: Path, expected: str, limit: int = _LIMIT_BYTES) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. `expected` says what to name."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path} ({error.strerror}); name {expected}") from None
    if len(data) > limit:
        raise ConfigError(f"{path} is over {limit >> 20} MiB; name {expected}")
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not Unicode text; name {expected}, saved as UTF-8") from None


def read_json_object(path: Path, expected: str) -> dict[str, Any]:
    text = read_text(path, expected)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path} is not JSON ({_fault(error)}); mend it, or name {expected}"
        ) from None
    except (RecursionError, ValueError):  # nested too deeply, or an integer too long to convert
        document = None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} does not hold a JSON object; name {expected}")
    return document


@contextmanager
def as_utf8(name: str) -> Iterator[str]:
    """A model's folder or hub name, with its text files in the one encoding transformers reads.

    If a folder has others, this is a temporary one of converted files and links to the rest.
    """
    entries = list(Path(name).absolute().iterdir()) if Path(name).is_dir() else []
    encoded = [path for path in entries if _needs_converting(path)]
    if not encoded:
        yield name
        return
    with tempfile.TemporaryDirectory(prefix="nkilib-") as folder:
        for path in entries:
            if path in encoded:
                text = read_text(path, "a model's folder", _TOKENIZER_LIMIT_BYTES)
                write_file(Path(folder, path.name), text)
            else:
                Path(folder, path.name).symlink_to(path)
        yield folder


def _needs_converting(path: Path) -> bool:
    is_text = path.suffix in (".json", ".jinja") or path.name == "merges.txt"
    if not is_text or path.name.startswith(".") or not path.is_file():  # macOS leaves ._* files
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def _fault(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    rest = error.doc[error.pos :].partition("\n")[0][:20]
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"a comma stands before the {rest[0]} on line {error.lineno}"
    return f"{error.msg} on line {error.lineno}, at {repr(rest) if rest else 'its end'}"
