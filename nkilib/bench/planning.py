"""What the cache costs the host: the time to plan a decode step, and GPT-OSS's memory."""

import statistics
import time
from functools import cache

from nkilib.bench.results import Goal, Row, Timing
from nkilib.cache import KVCache, KVCacheConfig, KVLayerSpec, PagedParams

_GPT_OSS = [KVLayerSpec(window=128), KVLayerSpec()] * 18
_BLOCK_SIZE = 32
_STEPS = 2 * _BLOCK_SIZE  # every sequence takes new blocks along the way


@cache  # the other rows' goals ask for the first again
def _plan_decode(sequences: int, context: int) -> Timing:
    """The median step: opening it, fetching all 36 layers' arguments, and closing it."""
    # Planning never touches the planes, so the smallest will do.
    config = KVCacheConfig(1, 1, sequences, context + _STEPS, PagedParams(_BLOCK_SIZE))
    kv_cache = KVCache.make(config, _GPT_OSS)
    slots = [kv_cache.admit()[0] for _ in range(sequences)]
    with kv_cache.step({slot: context - slot % _BLOCK_SIZE for slot in slots}):
        pass
    times = []
    for _ in range(_STEPS):
        start = time.perf_counter()
        with kv_cache.step(dict.fromkeys(slots, 1)) as step:
            list(step)
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times) * 1e6, modelled=False)


def _row(sequences: int, context: int, goal: Goal) -> Row:
    name = f"planning, {sequences} x {context:,} tokens"
    return Row(name, None, None, lambda: _plan_decode(sequences, context), goal)


_BASE = _row(64, 3000, Goal("1 ms", lambda _: 1000))
_LIKE_THE_TABLES = Goal("10 x the first", lambda _: 10 * _BASE.measure().time_us)
ROWS = [_BASE, _row(640, 3000, _LIKE_THE_TABLES), _row(64, 30000, _LIKE_THE_TABLES)]


def gpt_oss_memory() -> dict[str, int]:
    """Bytes for one sequence of 32,768 tokens. Untouched planes take no real memory."""

    def total(specs: list[KVLayerSpec], kv_dtype: str) -> int:
        config = KVCacheConfig(8, 64, 1, 32768, PagedParams(_BLOCK_SIZE), kv_dtype=kv_dtype)
        return sum(KVCache.make(config, specs).memory().values())

    return {
        "full attention in every layer": total([KVLayerSpec()] * len(_GPT_OSS), "bfloat16"),
        "recycled windows": total(_GPT_OSS, "bfloat16"),
        "recycled windows and FP8": total(_GPT_OSS, "float8_e4m3"),
    }


def memory_lines() -> list[str]:
    sizes = gpt_oss_memory()
    most = max(sizes.values())
    lines = [f"  {name}: {n / 2**20:,.0f} MiB ({n / most:.1%})" for name, n in sizes.items()]
    return ["KV cache of GPT-OSS, 36 layers and 32,768 tokens:", *lines]
