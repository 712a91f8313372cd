"""Every constant of the timing model, one set per chip, each with its basis.

"Row n" is a published measurement in docs/timing-model.md, which also lists the sources.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from nkilib.errors import ConfigError
from nkilib.targets import INF2, TRN1, TRN2, TRN3, Target, get_target

Basis = Literal["documented", "fitted", "assumed"]
DOCUMENTED: Basis = "documented"
FITTED: Basis = "fitted"
ASSUMED: Basis = "assumed"

TARGETS = (TRN1, INF2, TRN2, TRN3)


@dataclass(frozen=True)
class Constant:
    """One field of `Chip` on each of `TARGETS`."""

    values: tuple[float, ...]
    bases: tuple[Basis, ...]
    note: str
    is_latency: bool  # an undocumented delay, which `Chip.with_doubled_latencies` doubles


def _per_target(given: Any) -> tuple[Any, ...]:
    """Spread one value, or one for each generation, over `TARGETS`."""
    if not isinstance(given, tuple):
        return (given,) * len(TARGETS)
    if len(given) == len(TARGETS):
        return given
    return tuple(given[target.generation - 2] for target in TARGETS)


def _constant(
    values: float | tuple[float, ...],
    bases: Basis | tuple[Basis, ...],
    note: str,
    *,
    latency: bool = False,
    **options: Any,
) -> Any:
    constant = Constant(_per_target(values), _per_target(bases), note, latency)
    return field(metadata={"constant": constant}, **options)


_FITTED_ON_TRN2 = (ASSUMED, FITTED, ASSUMED)
_FITTED_FROM_TRN2 = (DOCUMENTED, FITTED, ASSUMED)


@dataclass(frozen=True)
class Chip:
    """The costs of one chip. Derive a variant with the methods or `dataclasses.replace`."""

    target: Target

    tensor_ghz: float = _constant(tuple(t.tensor_ghz for t in TARGETS), DOCUMENTED, "Clock")
    vector_ghz: float = _constant((1.12, 0.96, 1.2), DOCUMENTED, "Clock")
    scalar_ghz: float = _constant((1.4, 1.2, 1.2), DOCUMENTED, "Clock")
    gpsimd_ghz: float = _constant((1.4, 1.2, 1.2), DOCUMENTED, "Clock")

    matmul_extra_cycles: float = _constant(
        (0, 14, 14), _FITTED_FROM_TRN2, "Added to the moving size; row 10"
    )
    stationary_load_cycles: float = _constant(
        (32, 93, 93), _FITTED_FROM_TRN2, "128 columns, behind the previous multiply; row 10"
    )
    tensor_rate_limit: float = _constant(
        tuple(t.sustained_tflops / t.bf16_tflops for t in TARGETS),
        (FITTED, FITTED, ASSUMED),
        "Share of the peak that Tensor is held to; rows 10, 22a, 23a",
        default=1.0,
        kw_only=True,
    )
    throttle_window_ns: float = _constant(
        (0, 3000, 3000),
        (ASSUMED, DOCUMENTED, DOCUMENTED),
        "Tensor runs at half rate this long after a lull",
    )
    tensor_result_ns: float = _constant(200, ASSUMED, "End of a matmul to its result", latency=True)

    startup_cycles: float = _constant(
        60, ASSUMED, "Added to every Vector and Scalar instruction", latency=True
    )
    dependent_cycles: float = _constant(
        100, DOCUMENTED, "Replaces the start-up if the instruction is tiny or feeds the next"
    )
    result_cycles: float = _constant(
        260,
        (FITTED, ASSUMED, ASSUMED),
        "End of a Vector or Scalar instruction to its result; row 21",
        latency=True,
    )
    dynamic_offset_cycles: float = _constant(600, DOCUMENTED, "Least cost with a runtime offset")
    sum_readout_cycles: float = _constant(
        (64, 336, 336), _FITTED_FROM_TRN2, "Reading an activation's sum; 280 ns measured on trn2"
    )
    table_switch_ns: float = _constant(
        1300, _FITTED_ON_TRN2, "Loading another activation table; measured on trn2"
    )
    gpsimd_startup_cycles: float = _constant(150, DOCUMENTED, "Added to every GpSimd instruction")
    gpsimd_cycles_per_element: float = _constant(
        2, ASSUMED, "Except iota and affine_select, which take 1"
    )
    semaphore_ns: float = _constant(100, ASSUMED, "One engine signalling another", latency=True)

    dma_gb_per_s: float = _constant(
        tuple(t.dma_gb_per_s for t in TARGETS), DOCUMENTED, "One core's 16 DMA engines"
    )
    hbm_gb_per_s: float = _constant(
        (410, 657, 1030), _FITTED_FROM_TRN2, "All cores of a launch; row 11, 88% of the peak"
    )
    descriptor_ns: float = _constant(
        7, _FITTED_ON_TRN2, "Per contiguous run, on its engine; rows 1, 2", latency=True
    )
    dma_issue_ns: float = _constant(
        600, _FITTED_ON_TRN2, "Between swdge or prebuilt DMAs; rows 1, 5, 6", latency=True
    )
    hwdge_issue_ns: float = _constant(600, DOCUMENTED, "Between DMAs of one hardware generator")
    index_ns: float = _constant(10, ASSUMED, "GpSimd time per gather index", latency=True)
    dma_lead_ns: float = _constant(
        140, (ASSUMED, DOCUMENTED, ASSUMED), "Issue to first byte: 740 ns from the trigger"
    )
    dma_tail_ns: float = _constant(300, (ASSUMED, DOCUMENTED, ASSUMED), "Last byte to semaphore")
    dma_latency_ns: float = _constant(1300, DOCUMENTED, "Least time from trigger to semaphore")
    hbm_transpose_share: float = _constant(
        (0.25, 0.9, 0.9), (ASSUMED, DOCUMENTED, ASSUMED), "Of the copy rate"
    )
    sbuf_transpose_share: float = _constant(
        (0.25, 0.5, 0.5), (ASSUMED, DOCUMENTED, ASSUMED), "Of the copy rate"
    )

    exchange_ns: float = _constant(
        3000, _FITTED_ON_TRN2, "sendrecv and core_barrier; a barrier measured on trn2", latency=True
    )
    loop_sync_ns: float = _constant(
        500, ASSUMED, "All engines meet at each dynamic-loop iteration", latency=True
    )
    launch_ns: float = _constant(12000, _FITTED_ON_TRN2, "Once per launch; row 6", latency=True)
    reorder_window: int = _constant(
        128,
        (FITTED, FITTED, ASSUMED),
        "Instructions that an engine looks ahead; rows 5, 6, 8, 14, 18, 19b, 19c",
    )

    def __post_init__(self) -> None:
        if self.reorder_window < 1:
            raise ConfigError(f"reorder_window is {self.reorder_window}; use 1 (in order) or more")

    def with_doubled_latencies(self) -> "Chip":
        """This chip with every delay that AWS does not document twice as long."""
        names = [name for name, constant in CONSTANTS.items() if constant.is_latency]
        return replace(self, **{name: 2 * getattr(self, name) for name in names})

    def with_half_dma_rate(self) -> "Chip":
        """This chip with DMA engines and HBM moving half as many bytes a second."""
        return replace(self, dma_gb_per_s=self.dma_gb_per_s / 2, hbm_gb_per_s=self.hbm_gb_per_s / 2)

    def in_order(self) -> "Chip":
        """This chip with every engine held to strict program order."""
        return replace(self, reorder_window=1)


CONSTANTS: dict[str, Constant] = {
    entry.name: entry.metadata["constant"] for entry in fields(Chip) if entry.metadata
}


def get_chip(target: Target | str | None = None) -> Chip:
    """Return the nominal costs of a target; without one, of the target in the environment."""
    if not isinstance(target, Target):
        target = get_target(target)
    # A target that the caller made takes the constants of its generation's first chip.
    alike = [known for known in TARGETS if known.generation == target.generation]
    column = TARGETS.index(next((known for known in alike if known.name == target.name), alike[0]))
    values: dict[str, Any] = {name: constant.values[column] for name, constant in CONSTANTS.items()}
    return Chip(target, **values)
