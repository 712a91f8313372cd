"""``python -m nkilib``: the same as the ``nkilib`` command."""

import sys

from nkilib.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
