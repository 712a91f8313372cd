"""Importing the packages that only an extra installs."""

import importlib
from types import ModuleType

from nkilib.errors import MissingExtraError


def require(package: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `package`, or say in one line which extra `purpose` needs."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise  # it is installed but broken, which the extra would not mend
        raise MissingExtraError(
            f"{purpose} needs {package}; in a checkout of swa-fused-nki, run: "
            f"pip install '.[{extra}]'",
            name=package,
        ) from None
