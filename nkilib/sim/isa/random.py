"""Random numbers. Seeds and saved states repeat a sequence, but it is not the chip's sequence."""

from typing import Any

import numpy as np

from nkilib.sim import constants, dtypes
from nkilib.sim.constants import PARTITIONS
from nkilib.sim.context import current_core
from nkilib.sim.core import Core, NkiInstruction
from nkilib.sim.errors import violation
from nkilib.sim.isa import checks
from nkilib.sim.isa.elementwise import in_and_out
from nkilib.sim.operand import Operand

_STATE_WORDS = {"gpsimd": 6, "vector": 24}  # per partition


def _seeded(seed: Any, unit: str) -> np.ndarray:
    shape = (PARTITIONS, _STATE_WORDS[unit])
    return np.random.default_rng(seed).integers(2**32, size=shape, dtype=np.uint32)


def _state(core: Core, unit: str) -> np.ndarray:
    if unit not in core.random_states:
        core.random_states[unit] = _seeded([core.rank, _STATE_WORDS[unit]], unit)
    return core.random_states[unit]


def _draw(core: Core, unit: str, dst: Operand) -> np.ndarray:
    """32 bits for each element. Every partition advances a state of its own."""
    state = _state(core, unit)
    words = np.empty((dst.partitions, dst.free + state.shape[1]), np.uint32)
    for partition, row in enumerate(words):
        row[:] = np.random.default_rng(state[partition]).integers(2**32, size=len(row))
    state[: dst.partitions] = words[:, dst.free :]
    return words[:, : dst.free]


def _uniform(core: Core, dst: Operand) -> np.ndarray:
    return (_draw(core, "vector", dst) >> 8).astype(np.float32) / 2**24


def rng(dst: Any, engine: Any = constants.engine.vector, name: str | None = None) -> NkiInstruction:
    core = current_core()
    result = checks.typed(checks.tile(core, dst, "dst", "I23"), dtypes.INTEGERS, "dst", "I23")
    unit = checks.pick_engine(engine, ("vector", "gpsimd"), "I23", result)
    if unit == "gpsimd":
        core.require_generation(3, "rng on the GpSimd engine")
    step = core.issue("rng", unit, (result,), (), None, name)
    result.store_integers(_draw(core, unit, result))
    return step


def fill_uniform(core: Core, dst: Any, low: Any, high: Any, name: str | None) -> NkiInstruction:
    result = checks.tile(core, dst, "dst", "I23")
    low, high = (checks.scalar(core, bound, result, "a bound", "I23") for bound in (low, high))
    if not isinstance(low, Operand) and not isinstance(high, Operand) and low >= high:
        raise violation("I23", f"min ({low}) must be below max ({high})")
    step = core.issue("rand2", "vector", (result,), (low, high), None, name)
    start = checks.value_of(low)
    result.store(start + _uniform(core, result) * (checks.value_of(high) - start))
    return step


def rand2(dst: Any, min: Any, max: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    core.require_generation(4, "rand2")
    return fill_uniform(core, dst, min, max, name)


def dropout(dst: Any, data: Any, prob: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    result, source = in_and_out(core, dst, data, "I23")
    checks.typed(result, (source.dtype,), "dst", "I23")
    allowed = dtypes.FLOATS if source.dtype in dtypes.FLOATS else ("float32",)
    rate = checks.scalar(core, prob, source, "prob", "I23", allowed)
    step = core.issue("dropout", "vector", (result,), (source, rate), None, name)
    result.store_bits(source.load_bits() * (_uniform(core, result) >= checks.value_of(rate)))
    return step


def set_rng_seed(src_seeds: Any, name: str | None = None) -> NkiInstruction:
    core = current_core()
    seed = checks.sized(checks.tile(core, src_seeds, "src_seeds", "I23"), 1, 1, "src_seeds", "I23")
    checks.typed(seed, dtypes.INT32 | {"float32"}, "src_seeds", "I23")
    core.random_states["vector"] = _seeded(int(core.values_of(seed)[0, 0]) % 2**32, "vector")
    return core.issue("set_rng_seed", "vector", (), (seed,), None, name)


def _state_tile(core: Core, view: Any, engine: Any, role: str) -> tuple[Operand, Any]:
    tile = checks.typed(checks.tile(core, view, role, "I23"), ("uint32",), role, "I23")
    unit = checks.pick_engine(engine, ("gpsimd", "vector"), "I23", tile)
    core.require_generation(3 if unit == "gpsimd" else 4, f"the {unit} engine's random state")
    return checks.sized(tile, tile.partitions, _STATE_WORDS[unit], role, "I23"), unit


def rand_set_state(
    src_seeds: Any, engine: Any = constants.engine.gpsimd, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    checks.sbuf_tile(core, src_seeds, "src_seeds", "I23")
    seeds, unit = _state_tile(core, src_seeds, engine, "src_seeds")
    _state(core, unit)[: seeds.partitions] = core.values_of(seeds)
    return core.issue("rand_set_state", unit, (), (seeds,), None, name)


def rand_get_state(
    dst: Any, engine: Any = constants.engine.gpsimd, name: str | None = None
) -> NkiInstruction:
    core = current_core()
    result, unit = _state_tile(core, dst, engine, "dst")
    step = core.issue("rand_get_state", unit, (result,), (), None, name)
    result.store_bits(_state(core, unit)[: result.partitions])
    return step
