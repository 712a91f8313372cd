"""Tells a kernel's refusal of what the user chose from a fault of our own.

Kernel code can only assert. A refusal begins with the name of the argument at fault, so one that
names no argument, or an argument that the layer builds itself, is a bug and stays an assertion.
"""

import re

from nkilib.cache.errors import SpecError, WeightsError

_OF_THE_WEIGHTS = re.compile(
    r"(d_head|num_q_heads|num_kv_heads) (is|x) |hidden_states has a hidden size"
)
# The cache's sizes, and a call that is too large even at the smallest bucket.
_OF_THE_CACHE = re.compile(
    r"block_size is |(v_cache|block_tables|hidden_states|sliding_window) (has|is) .*\blimit\b"
)
_OF_THE_BATCH = re.compile(r"(hidden_states|block_tables) has (?!a hidden size).*\blimit\b")


def is_refusal(assertion: AssertionError) -> bool:
    return user_error(assertion, 0) is not None


def is_batch_too_large(assertion: AssertionError) -> bool:
    """Whether a call of fewer sequences might be taken."""
    return _OF_THE_BATCH.match(str(assertion)) is not None


def user_error(assertion: AssertionError, layer: int) -> SpecError | None:
    """The error to raise for a kernel's assertion, or None if the user is not at fault."""
    for pattern, error in ((_OF_THE_WEIGHTS, WeightsError), (_OF_THE_CACHE, SpecError)):
        if pattern.match(str(assertion)):
            return error("kernel", f"refused the call: {assertion}", layer)
    return None
