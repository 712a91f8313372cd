"""Attention over a block-paged KV cache: the fused kernels, and each of their stages on its own."""

import nkilib.kernels  # noqa: F401  (makes `import nki` work without the SDK)
from nkilib.experimental.attention.output_projection import output_projection
from nkilib.experimental.attention.paged_attention import paged_attention
from nkilib.experimental.attention.qkv_rope import qkv_rope
from nkilib.experimental.attention.swa_fused_cte import swa_fused_cte
from nkilib.experimental.attention.swa_fused_tkg import swa_fused_tkg
from nkilib.experimental.attention.write_kv_cache import write_kv_cache

__all__ = [
    "output_projection",
    "paged_attention",
    "qkv_rope",
    "swa_fused_cte",
    "swa_fused_tkg",
    "write_kv_cache",
]
