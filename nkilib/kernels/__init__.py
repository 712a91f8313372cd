"""The parts that the kernels are built from. Private: the entry points are in `experimental`.

Each folder uses only those above it in this list, and the table in `spec/support.py`:

    tile/      single tiles: allocation, copies, transposes, index arithmetic, tasks
    spec/      what a call means: geometry, window, head layout, variant, argument checks
    matmul/    projections: weights, products, epilogues, RoPE, streaming
    hooks/     where a variant acts: on the input, on Q and K, and on the scores
    paged/     the KV cache: layout, block tables, gathers, scatters, KV scratch
    softmax/   attention proper: masks, online and two-pass softmax, split-KV
    layer.py   the checked arguments of a fused call
    prefill/   the schedule for many new tokens
    decode/    the schedule for few
    ragged/    the schedule for sequences of all lengths at once

Everything here is NKI, and keeps to the Python subset that AWS's compiler accepts.
"""

from nkilib._backend.which_nki import ensure_nki

ensure_nki()
