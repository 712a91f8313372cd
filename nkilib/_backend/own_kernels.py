"""Our kernels, for the rest of this package to call.

Under ``NKILIB_FORCE_BUNDLED_LIBRARY`` an import from ``nkilib.experimental`` may give AWS's kernel
of the same name, whose limits and results differ from those that our layers are written for.
"""

from typing import Any

from nkilib._overlay import import_ours


def _kernel(package: str, name: str) -> Any:
    return getattr(import_ours(f"nkilib.experimental.{package}.{name}"), name)


linear = _kernel("projection", "linear")
output_projection = _kernel("attention", "output_projection")
paged_attention = _kernel("attention", "paged_attention")
qkv_rope = _kernel("attention", "qkv_rope")
swa_fused_cte = _kernel("attention", "swa_fused_cte")
swa_fused_tkg = _kernel("attention", "swa_fused_tkg")
write_kv_cache = _kernel("attention", "write_kv_cache")
