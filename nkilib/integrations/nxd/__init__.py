"""GPT-OSS attention in NxD Inference, on the fused kernels.

Written from the source of NxD Inference 0.9.0. It has not run inside NxD Inference.
"""

from nkilib.integrations.nxd.attention import NkiAttentionMixin
from nkilib.integrations.nxd.switch import use_nki_attention, use_stock_attention

__all__ = ["NkiAttentionMixin", "use_nki_attention", "use_stock_attention"]
