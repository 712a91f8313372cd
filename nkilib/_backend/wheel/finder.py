"""Makes ``import nkilib`` find swa-fused-nki, which cannot live in ``site-packages/nkilib``.

That folder belongs to the Neuron SDK. The wheel installs this file as
``_swa_fused_nki/__init__.py`` with our package beside it, and a .pth file imports it at every
interpreter start. So it imports nothing that ``site`` has not loaded and reads no file until
``nkilib`` is asked for. Our package then attaches the SDK's modules itself (``nkilib._overlay``).
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would cost every interpreter several milliseconds
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "nkilib":
            return None
        from importlib.util import spec_from_file_location

        # A checkout on sys.path (the working directory, an editable install) comes first.
        for entry in (*sys.path, os.path.dirname(__file__)):
            folder = os.path.abspath(os.path.join(entry, "nkilib"))
            if os.path.isfile(os.path.join(folder, "_overlay.py")):
                return spec_from_file_location(name, os.path.join(folder, "__init__.py"))
        return None


sys.meta_path.insert(0, _Finder)
