"""Sorts executed instructions into forms: what the compiler sees, less sizes and constants.

A form is one line of text, close to the call that made it:

    tensor_scalar vector op0=multiply dst=sbuf:bfloat16 data=psum:float32 operand0=sbuf:float32

That is the instruction, its engine, its operations and modes, and each tile as memory:dtype. A tile
may be marked `:broadcast` (a stride of 0) or `:indirect` (a run-time address). A DMA that does not
cast only moves bytes, so its dtype is `any`.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from nkilib.sim.trace import Access, Instruction

_OPTIONS = (
    *("op", "op0", "op1", "cmp_op", "comp_op0", "comp_op1", "reduce_op", "reduce_cmd"),
    *("perf_mode", "is_transpose", "tile_size", "axes", "dge_mode", "oob_mode", "dma_engine"),
)
_DEFAULTS = (None, False, "idle", "unknown", "error", "dma")
_MOVES_BYTES = ("dma_copy", "sendrecv", "core_barrier")
_READS = {
    "activation": ("data", "bias", "scale"),
    "affine_select": ("on_true_tile", "offset"),
    "nc_matmul": ("stationary", "moving"),
    "nc_n_gather": ("data", "indices"),
    "nc_transpose": ("data",),
    "range_select": ("on_true_tile", "bound0", "bound1"),
    "reciprocal": ("data",),
    "scalar_tensor_tensor": ("data", "operand1", "operand0"),
    "tensor_copy_predicated": ("src", "predicate"),
    "tensor_reduce": ("data",),
    "tensor_scalar": ("data", "operand0", "operand1"),
    "tensor_scalar_reduce": ("data", "operand0", "reduce_init"),
    "tensor_tensor": ("data1", "data2"),
}


@dataclass(frozen=True)
class Tile:
    memory: str
    dtype: str
    broadcast: bool = False
    indirect: bool = False

    def __str__(self) -> str:
        marks = ":broadcast" * self.broadcast + ":indirect" * self.indirect
        return f"{self.memory}:{self.dtype}{marks}"


@dataclass(frozen=True)
class Form:
    name: str
    engine: str
    options: tuple[tuple[str, str], ...]
    tiles: tuple[tuple[str, Tile], ...]

    def __str__(self) -> str:
        pairs = (f"{key}={value}" for key, value in (*self.options, *self.tiles))
        return " ".join([self.name, self.engine, *pairs])

    @staticmethod
    def parse(text: str) -> "Form":
        name, engine, *pairs = text.split()
        options, tiles = [], []
        for key, _, value in (pair.partition("=") for pair in pairs):
            if ":" in value:
                memory, dtype, *marks = value.split(":")
                tiles.append((key, Tile(memory, dtype, "broadcast" in marks, "indirect" in marks)))
            else:
                options.append((key, value))
        return Form(name, engine, tuple(options), tuple(tiles))


def form_of(instruction: Instruction) -> Form:
    accesses = [
        *zip(("dst", "reduce_res"), instruction.writes, strict=False),
        *zip(_read_roles(instruction), instruction.reads, strict=True),
    ]
    # A kernel can mix the two kinds of e4m3 only on chips that read them alike (rule F4).
    moved = {access.dtype.removesuffix("fn") for role, access in accesses if role in ("dst", "src")}
    is_bytes = instruction.name in _MOVES_BYTES and len(moved) == 1
    tiles = [
        (role, _tile(access, is_bytes and role in ("dst", "src"))) for role, access in accesses
    ]
    options = [(key, _option(instruction, key)) for key in _OPTIONS]
    return Form(
        instruction.name,
        instruction.engine,
        tuple((key, value) for key, value in options if value),
        tuple(tiles),
    )


def _read_roles(instruction: Instruction) -> list[str]:
    """The parameter behind each read. A constant in a tile's place leaves no read."""
    detail, count = instruction.detail, len(instruction.reads)
    roles = list(_READS.get(instruction.name, ("src",)))
    if detail.get("operand0") == "constant":
        roles.remove("operand0")
    if detail.get("scale") == "tile" and count == 2:
        roles.remove("bias")
    if "offset" in detail:
        roles.append(detail["offset"])
    return roles[:count] + [f"input{index}" for index in range(len(roles), count)]


def _tile(access: Access, is_bytes: bool) -> Tile:
    broadcast = any(stride == 0 and count > 1 for stride, count in access.pattern)
    dtype = "any" if is_bytes else access.dtype
    return Tile(access.buffer.space, dtype, broadcast, access.indirect)


def _option(instruction: Instruction, key: str) -> str:
    """An option as text, or nothing if it has its default."""
    value = instruction.detail.get(key)
    if value in _DEFAULTS or (key, value) == ("perf_mode", "none"):
        return ""
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def read_table(text: str) -> list[tuple[int, str, Form]]:
    """Forms listed under headings such as `[gen2 gen3] a note`, as (generation, note, form)."""
    rows: list[tuple[int, str, Form]] = []
    generations: list[int] = []
    note = ""
    for line in text.splitlines():
        if line.startswith("["):
            names, _, note = line[1:].partition("]")
            generations = [int(name.removeprefix("gen")) for name in names.split()]
        elif line.strip() and not line.startswith("#"):
            if not generations:
                raise ValueError(f"{line!r} stands above the first [gen...] heading")
            rows += [(generation, note.strip(), Form.parse(line)) for generation in generations]
    return rows


def write_table(rows: Iterable[tuple[int, str, Form]]) -> str:
    """The inverse of `read_table`."""
    generations = defaultdict(set)
    for generation, note, form in rows:
        generations[note, str(form)].add(generation)
    sections = defaultdict(list)
    for (note, form_text), found in generations.items():
        names = " ".join(f"gen{generation}" for generation in sorted(found))
        sections[f"[{names}] {note}".strip()].append(form_text)
    return "".join("\n".join(["", key, *sorted(sections[key]), ""]) for key in sorted(sections))
