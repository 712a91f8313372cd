"""Loads a model by hub name or folder for the commands, refusing before the weights are fetched."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from nkilib.errors import ConfigError
from nkilib.integrations._model_config import ModelConfig, read_config


def load_config(name: str) -> ModelConfig:
    if Path(name).is_dir():
        return read_config(name)
    if Path(name).exists():
        raise ConfigError(f"{name} is a file; name the model's folder")
    try:
        file = transformers.utils.cached_file(name, "config.json")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{name!r} is neither a folder nor a model that the hub gives ({_cause(error)}); check "
            "the spelling and the connection, and run `hf auth login` if the model is gated"
        ) from error
    if file is None:
        raise ConfigError(f"{name} has no config.json; name a model in transformers' format")
    return read_config(file)


def load_tokenizer(name: str) -> Any:
    with _loading("tokenizer", name):
        return transformers.AutoTokenizer.from_pretrained(name)


def load_model(name: str, dtype: str) -> Any:
    keyword = "torch_dtype" if transformers.__version__.startswith("4.55.") else "dtype"
    with _loading("weights", name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, output_loading_info=True, **{keyword: getattr(torch, dtype)}
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise ConfigError(f"{name} lacks {missing[0]}, which its config needs; download it again")
    return model.eval()


@contextlib.contextmanager
def _loading(part: str, name: str) -> Iterator[None]:
    """Keeps a failure to one line: transformers would log a report before it raises."""
    log = transformers.utils.logging
    verbosity = log.get_verbosity()
    log.set_verbosity_error()
    if not sys.stderr.isatty():
        log.disable_progress_bar()
    try:
        yield
    except Exception as error:  # each file format's library raises types of its own
        raise ConfigError(
            f"cannot load the {part} of {name} ({_cause(error)}); download the model again, or "
            "save it with save_pretrained"
        ) from error
    finally:
        log.set_verbosity(verbosity)


def _cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0].rstrip(".: ") or type(error).__name__
