"""A short form of `make accuracy`: all 30 layers of SmolLM2, with its real weights."""

import pytest
import torch

from nkilib.errors import ConfigError
from nkilib.integrations.hf import loading
from validation.accuracy import KL_LIMITS, MODEL, TEXT, compare


def test_smollm2_agrees_with_stock_transformers():
    try:
        loading.load_config(MODEL)
    except ConfigError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip(f"the hub cannot be reached: {error}")
    model = loading.load_model(MODEL, "float32")
    ids = torch.tensor([loading.load_tokenizer(MODEL)(TEXT).input_ids[:64]])
    bf16, fp8 = (compare(model, ids, dtype, [0, 20, 63, 64]).mean_kl for dtype in KL_LIMITS)
    assert 0 < bf16 <= KL_LIMITS["bfloat16"]
    assert 2 * bf16 < fp8 <= KL_LIMITS["float8_e4m3"]  # the excess shows that the cache is read
