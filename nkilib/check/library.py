"""The rules for using NKI, Python's built-ins and other libraries from a kernel."""

import ast
import inspect
from collections.abc import Iterator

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

_SUPERSEDED = {
    "nki.language.affine_range": "is deprecated; use range",
    "nki.language.sequential_range": "is deprecated; use range",
    "nki.language.static_range": "is deprecated; use range",
    "nki.language.dynamic_range": "is deprecated; use nl.fori_loop",
    "nki.language.tile_size.total_available_sbuf_size": "is deprecated; use sbuf_fmax_bytes",
    "nki.isa.tensor_copy_dynamic_src": "was removed; use tensor_copy with .ap(scalar_offset=...)",
    "nki.isa.tensor_copy_dynamic_dst": "was removed; use tensor_copy with .ap(scalar_offset=...)",
}

TENSOR_MAKERS = tuple(
    f"nki.language.{name}"
    for name in ("ndarray", "zeros", "ones", "full", "zeros_like", "empty_like", "load")
)
# Every other function of nki.language computes on tensors, and is experimental.
_NOT_MATHS = {
    *TENSOR_MAKERS,
    *(
        f"nki.language.{name}"
        for group in (
            "store ds shared_constant shared_identity_matrix device_print NKIObject",
            "fori_loop while_loop no_reorder program_id num_programs program_ndim",
            "is_hbm is_on_chip is_psum is_sbuf",
        )
        for name in group.split()
    ),
}
_ENUM_PARAMETERS = ("engine", "dma_engine", "dge_mode", "oob_mode", "reduce_cmd", "perf_mode")


def use_breaches(name: Library, call: ast.Call | None) -> Iterator[Breach]:
    """Judge one mention of a library name; `call` is the call, if the name is being called."""
    package, _, member = name.dotted.partition(".")
    if package == "nki":
        yield from _nki_use(name, call)
    elif package == "neuronxcc":
        yield "P9", f"{name.dotted} is the old namespace; import nki instead"
    elif call is None:
        if package not in _READABLE:
            yield "P7", f"reads {name.dotted}; a kernel may depend on its arguments alone"
    elif member not in _ACCEPTED_CALLS.get(package, "").split():
        shown = member if package == "builtins" else name.dotted
        yield "P4", f"{shown}() is not known to compile; write it out, or call it on the host"


def _nki_use(name: Library, call: ast.Call | None) -> Iterator[Breach]:
    if name.dotted in _SUPERSEDED:
        yield "P9", f"{name.dotted} {_SUPERSEDED[name.dotted]}"
    elif (found := api.find(name.dotted)) is None:
        yield "API", api.describe_missing(name.dotted)
    elif call is not None:
        if name.dotted.rpartition(".")[0] == "nki.language" and name.dotted not in _NOT_MATHS:
            yield "P8", f"{name.dotted}() is experimental; use a nki.isa instruction with dst"
        elif inspect.isroutine(found):
            yield from call_breaches(name.dotted, inspect.signature(found), call)


def call_breaches(name: str, signature: inspect.Signature, call: ast.Call) -> Iterator[Breach]:
    """Judge the arguments of a call to an NKI function or tensor method."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if len(keywords) < len(call.keywords) or any(isinstance(a, ast.Starred) for a in call.args):
        return  # already reported, and the arguments are unknown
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
    for parameter, value in bound.items():
        if isinstance(value, ast.Constant):
            if parameter in _ENUM_PARAMETERS and isinstance(value.value, int):
                yield "P5", f"{parameter}={value.value}; pass the member of the nki.isa enum"
            elif parameter == "buffer" and isinstance(value.value, str):
                yield "P5", f"buffer={value.value!r}; pass nl.{value.value}"
