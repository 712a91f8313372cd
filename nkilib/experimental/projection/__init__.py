"""The projection kernel. `nkilib.linear` holds the layers that drive it."""

import nkilib.kernels  # noqa: F401  (makes `import nki` work without the SDK)
from nkilib.experimental.projection.linear import linear

__all__ = ["linear"]
