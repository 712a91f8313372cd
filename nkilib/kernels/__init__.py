"""The stages that the kernels are built from. Private: the entry points are in `experimental`.

Everything in this package is NKI, and keeps to the Python subset that AWS's compiler accepts.
"""

from nkilib._backend.which_nki import ensure_nki

ensure_nki()
