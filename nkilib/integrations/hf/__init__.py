"""Run the attention of a transformers model on the fused kernels and their cache."""

from nkilib._host.extras import require

for _package in ("torch", "transformers"):
    require(_package, extra="hf", purpose="running a transformers model")

from nkilib.integrations.hf.attention import NkiAttention, use_nki_attention  # noqa: E402
from nkilib.integrations.hf.calibration import calibrate  # noqa: E402
from nkilib.integrations.hf.scales import KVScales  # noqa: E402

__all__ = ["KVScales", "NkiAttention", "calibrate", "use_nki_attention"]
