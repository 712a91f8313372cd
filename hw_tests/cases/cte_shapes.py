"""`swa_fused_cte` on either side of every edge: tile, chunk, block, window and core split."""

from hw_tests.cases.support import each_workload, verify_cte

NARROW = {"hidden": 64, "q_heads": 2, "kv_heads": 1}  # for cases about the token axis


@each_workload(
    *({"tokens": n} for n in (1, 2, 31, 127, 128, 129, 255, 256, 257, 511, 513, 1153)), **NARROW
)
def test_any_length_from_an_empty_cache(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    *({"prior": n, "tokens": 130} for n in (1, 64, 126, 127, 128, 129, 255, 256)),
    {"prior": 131, "tokens": 1},
    {"prior": 130, "tokens": 1},
    {"prior": 127, "tokens": 2},
    {"prior": 77, "tokens": 128},
    {"prior": 301, "tokens": 641},
    {"prior": 130_941, "tokens": 131},
    cache_dtype="e4m3",
    **NARROW,
)
def test_any_prior(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    *({"window": n, "tokens": 140, "prior": 133} for n in (1, 2, 32, 33, 64, 127)),
    {"window": 50, "tokens": 49, "prior": 0},
    {"window": 50, "tokens": 51, "prior": 49},
    {"window": 50, "tokens": 50, "prior": 48},
    {"window": 65, "tokens": 530, "prior": 7},
    block_size=32,
    **NARROW,
)
def test_any_window(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    *(
        {"block_size": size, "cache_dtype": dtype, "prior": prior}
        for size in (16, 32, 64, 256, 384)
        for dtype, prior in (("bf16", 2 * size), ("e4m3", 2 * size - 3))
    ),
    {"block_size": 16, "tokens": 15},
    {"block_size": 16, "tokens": 17, "prior": 15, "cache_dtype": "e4m3"},
    tokens=150,
    hidden=64,
    q_heads=2,
)
def test_any_block_size(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    {"batch": 2, "prior": 77},
    {"batch": 3, "prior": (0, 131, 64), "cache_dtype": "e4m3"},
    {"batch": 2, "prior": (255, 2), "tokens": 290, "window": 100},
    {"batch": 5, "prior": (1000, 0, 1, 128, 33), "tokens": 3, "cache_dtype": "e5m2"},
    tokens=70,
    block_size=32,
    **NARROW,
)
def test_batches_with_shared_or_separate_priors(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    {"q_heads": 1, "kv_heads": 1},
    {"q_heads": 9, "kv_heads": 3},
    {"q_heads": 3, "kv_heads": 3, "cache_dtype": "bf16"},
    {"q_heads": 8, "kv_heads": 1},
    {"q_heads": 12, "kv_heads": 12, "tokens": 20},
    {"q_heads": 1, "kv_heads": 1, "d_head": 128},
    {"q_heads": 4, "kv_heads": 2, "d_head": 128, "cache_dtype": "bf16", "tokens": 270},
    {"q_heads": 9, "kv_heads": 3, "d_head": 128, "tokens": 40},
    tokens=135,
    hidden=64,
    prior=71,
    cache_dtype="e4m3",
)
def test_any_heads(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    *({"hidden": n} for n in (32, 96, 160, 256, 544, 1056)), tokens=133, q_heads=2, kv_heads=1
)
def test_any_hidden_size(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    {"qkv_bias": False},
    {"op_bias": False},
    {"sink": False},
    {"qkv_bias": False, "op_bias": False, "sink": False},
    {"rope_dtype": "bf16"},
    {"scale_rows": 128, "cache_dtype": "e4m3"},
    tokens=260,
    prior=9,
    **NARROW,
)
def test_optional_arguments(launcher, workload):
    verify_cte(launcher, workload)


@each_workload(
    {"window": 129, "prior": 131},
    {"window": 300, "prior": 37, "tokens": 400},
    {"window": 1024, "prior": 1301, "cache_dtype": "e4m3", "stale_entries": True},
    {"window": 0, "prior": 0, "tokens": 530},
    {"window": 0, "prior": 1101, "cache_dtype": "e4m3"},
    {"window": 0, "batch": 2, "prior": (0, 513), "table_width": 64},
    tokens=140,
    block_size=32,
    **NARROW,
)
def test_wide_windows_and_full_attention(launcher, workload):
    verify_cte(launcher, workload)
