"""Shows a child process the folder in FAKE_MACHINE in place of the real /dev and /sys."""

import os
from pathlib import Path

from nkilib import _sdk

_sdk.SYSTEM_ROOT = Path(os.environ["FAKE_MACHINE"])
