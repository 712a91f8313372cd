"""Shows a child process the folder in FAKE_MACHINE in place of the real /dev and /sys."""

import os
from pathlib import Path

from nkilib._backend import sdk

sdk.SYSTEM_ROOT = Path(os.environ["FAKE_MACHINE"])
