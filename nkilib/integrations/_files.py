"""Reading the text and JSON files that users name, however their editor saved them."""

import json
from pathlib import Path
from typing import Any

from nkilib.errors import ConfigError

_LIMIT_BYTES = 2**24  # far above any config, and far below the weights that lie beside one


def read_text(path: Path, expected: str) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark. `expected` says what to name."""
    try:
        with path.open("rb") as file:
            data = file.read(_LIMIT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path} ({error.strerror}); name {expected}") from None
    if len(data) > _LIMIT_BYTES:
        raise ConfigError(f"{path} is over {_LIMIT_BYTES >> 20} MiB; name {expected}")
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


def _fault(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    rest = error.doc[error.pos :].partition("\n")[0][:20]
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return f"a comma stands before the {rest[0]} on line {error.lineno}"
    return f"{error.msg} on line {error.lineno}, at {repr(rest) if rest else 'its end'}"
