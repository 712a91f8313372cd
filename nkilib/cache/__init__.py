"""A KV cache, described layer by layer, that builds the kernels' block tables."""

from nkilib.cache.cache import KVCache
from nkilib.cache.errors import (
    CacheError,
    LengthError,
    PoolExhaustedError,
    SlotError,
    SpecError,
    WindowError,
)
from nkilib.cache.planes import LAYOUT_VERSION
from nkilib.cache.pool import BlockUsage
from nkilib.cache.spec import KVCacheConfig, KVLayerSpec, KVQuantSpec, PagedParams
from nkilib.cache.step import LayerView, Step
from nkilib.cache.storage import StateView

__all__ = [
    "LAYOUT_VERSION",
    "BlockUsage",
    "CacheError",
    "KVCache",
    "KVCacheConfig",
    "KVLayerSpec",
    "KVQuantSpec",
    "LayerView",
    "LengthError",
    "PagedParams",
    "PoolExhaustedError",
    "SlotError",
    "SpecError",
    "StateView",
    "Step",
    "WindowError",
]
