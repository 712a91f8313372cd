"""The rules for using NKI, Python's built-ins and other libraries from a kernel."""

import ast
from collections.abc import Iterator

from nkilib._backend.nki_versions import NKI_05, NKI_06, STABLE_SINCE, NkiVersion
from nkilib.check import api
from nkilib.check.names import Library
from nkilib.check.syntax import Breach

# Those that AWS's language guide lists or that kernels shipped by AWS call.
_ACCEPTED_CALLS = {
    "builtins": "abs dict divmod float int isinstance len list max min print range slice str tuple",
    "math": "ceil floor gcd sqrt",
}
# Their constants and dtypes may be read; anything else outside NKI is state that the cache misses.
_READABLE = ("builtins", "math", "numpy", "ml_dtypes")
# A tracer runs any library, so there only these count as outside state.
_STATEFUL = ("builtins.input", "builtins.open", "datetime", "numpy.random", "os", "random", "time")

# The first supported version in which a name should no longer be used, and why.
_SUPERSEDED = {
    "nki.language.affine_range": (NKI_05, "is deprecated; use range"),
    "nki.language.sequential_range": (NKI_05, "is deprecated; use range"),
    "nki.language.static_range": (NKI_06, "is deprecated; use range"),
    "nki.language.dynamic_range": (NKI_06, "is deprecated; use nl.fori_loop"),
    "nki.language.tile_size.total_available_sbuf_size": (
        NKI_05,
        "is deprecated; use sbuf_fmax_bytes",
    ),
    **dict.fromkeys(
        ("nki.isa.tensor_copy_dynamic_src", "nki.isa.tensor_copy_dynamic_dst"),
        (NKI_05, "was removed; use tensor_copy with .ap(scalar_offset=...)"),
    ),
}


def _language(*groups: str) -> frozenset[str]:
    return frozenset(f"nki.language.{name}" for group in groups for name in group.split())


_ALLOCATORS = _language(
    "ndarray zeros ones full zeros_like empty_like load shared_constant shared_identity_matrix"
)
# Every other function of nki.language computes on tensors, and is experimental unless stable.
_NOT_MATHS = _ALLOCATORS | _language(
    "store ds device_print NKIObject MemoryRegion",
    "affine_range sequential_range static_range dynamic_range fori_loop while_loop no_reorder",
    "program_id num_programs program_ndim is_hbm is_on_chip is_psum is_sbuf",
    "tiles blocks alloc_tiles alloc_blocks profiler_region_open profiler_region_close",
)
_ENUM_PARAMETERS = ("engine", "dma_engine", "dge_mode", "oob_mode", "reduce_cmd", "perf_mode")


def returns_tensor(name: Library) -> bool:
    return name.dotted in _ALLOCATORS or (_is_maths(name) and api.exists(name.dotted))


def _is_maths(name: Library) -> bool:
    return name.dotted.rpartition(".")[0] == "nki.language" and name.dotted not in _NOT_MATHS


def use_breaches(name: Library, call: ast.Call | None, version: NkiVersion) -> Iterator[Breach]:
    """Judge one mention of a library name; `call` is the call, if the name is being called."""
    package, _, member = name.dotted.partition(".")
    impure = ("P7", f"reads {name.dotted}; a kernel may depend on its arguments alone")
    if package == "nki":
        yield from _nki_use(name, call, version)
    elif package == "neuronxcc":
        yield "P9", f"{name.dotted} is the old namespace; import nki instead"
    elif version.traces_python:
        if any(map(name.within, _STATEFUL)):
            yield impure
    elif call is None:
        if package not in _READABLE:
            yield impure
    elif member not in _ACCEPTED_CALLS.get(package, "").split():
        shown = member if package == "builtins" else name.dotted
        yield "P4", f"{shown}() is not known to compile; write it out, or call it on the host"


def _nki_use(name: Library, call: ast.Call | None, version: NkiVersion) -> Iterator[Breach]:
    dotted = name.dotted
    if reason := version.lacks(dotted):
        yield "API", reason
    elif dotted in _SUPERSEDED and version >= _SUPERSEDED[dotted][0]:
        yield "P9", f"{dotted} {_SUPERSEDED[dotted][1]}"
    elif not api.exists(dotted):
        yield "API", api.describe_missing(dotted, version)
    elif call is None:
        return
    elif problem := _known_issue(dotted, call):
        yield "API", f"{dotted}() does not compile{problem}"
    elif _is_maths(name) and not (dotted in STABLE_SINCE and version >= STABLE_SINCE[dotted]):
        yield "P8", f"{dotted}() is experimental; use a nki.isa instruction with dst"
    else:
        yield from call_breaches(dotted, call, version)


def _known_issue(dotted: str, call: ast.Call) -> str | None:
    """The known issues of NKI 0.4's release notes, which every later release carries forward."""
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    match dotted.removeprefix("nki.language."), given:
        case "divide", _:
            return "; multiply by nisa.reciprocal"
        case "mod" | "fmod", _:
            return "; no engine has the instruction"
        case "matmul", [_, _] | [_, _, ast.Constant(value=False)]:
            return " without transpose_x=True"
        case "power", [_, ast.Constant(value=int() | float()), *_]:
            return " with a scalar exponent; pass a tile"
        case "random_seed", [ast.Constant()]:
            return " with a scalar; pass a [1, 1] tile"
    return None


def call_breaches(dotted: str, call: ast.Call, version: NkiVersion) -> Iterator[Breach]:
    """Judge the arguments of a call to an NKI function or method."""
    signature = api.signature(dotted)
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    unpacks = len(keywords) < len(call.keywords) or ast.Starred in map(type, call.args)
    if signature is None or unpacks:
        return
    name = dotted.replace("nki.language.NkiTensor", "tensor")
    try:
        bound = signature.bind(*call.args, **keywords).arguments
    except TypeError as error:
        known = list(signature.parameters)
        unknown = [keyword for keyword in keywords if keyword not in known]
        for keyword in unknown:
            yield "API", f"{name}() has no parameter `{keyword}`{api.suggestion(keyword, known)}"
        if known[:1] == ["dst"] and "dst" not in keywords and not call.args:
            yield "P8", f"{name}() returns no tensor; pass it dst"
        elif not unknown:
            yield "API", f"{name}(): {error}"
        return
    constants = {key: node.value for key, node in bound.items() if isinstance(node, ast.Constant)}
    not_none = [key for key in bound if constants.get(key, ...) is not None]
    for given in (bound, not_none):  # None neither excuses a new keyword nor fills a needed one
        yield from (("API", reason) for reason in version.refused_arguments(dotted, given))
    for parameter, value in constants.items():
        if parameter in _ENUM_PARAMETERS and isinstance(value, int):
            yield "P5", f"{parameter}={value}; pass the member of the nki.isa enum"
        elif parameter == "buffer" and isinstance(value, str):
            yield "P5", f"buffer={value!r}; pass nl.{value}"
