"""What `nkilib selftest` runs. Private: the command and its report are the interface."""

import nkilib.kernels  # noqa: F401  (makes `import nki` work without the SDK)
