"""What the parser of NKI 0.5 and 0.6 refuses in one syntax node, whatever its names stand for."""

import ast
from collections.abc import Iterator

import numpy as np

Breach = tuple[str, str]  # rule, message

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_USE_A_LOOP = "build a list in a for loop"

_REFUSED: dict[type[ast.AST], Breach] = {
    ast.ListComp: ("P3", f"list comprehension; {_USE_A_LOOP}"),
    ast.SetComp: ("P3", f"set comprehension; {_USE_A_LOOP}"),
    ast.DictComp: ("P3", "dict comprehension; fill a dict in a for loop"),
    ast.GeneratorExp: ("P3", f"generator expression; {_USE_A_LOOP}"),
    ast.Yield: ("P3", "yield; return a list"),
    ast.YieldFrom: ("P3", "yield from; return a list"),
    ast.Nonlocal: ("P3", "nonlocal; keep the state in a tile or a record"),
    ast.ClassDef: ("P3", "nested class; define it at module level"),
    ast.Lambda: ("P4", "lambda; pass a module-level function"),
    ast.Raise: ("P4", 'raise; write assert condition, "message"'),
    ast.Try: ("P4", "try; test the condition with if"),
    ast.NamedExpr: ("P4", "the := operator; assign in a statement"),
    ast.Set: ("P4", "set; use a tuple"),
    ast.Delete: ("P4", "del; leave the name bound"),
    ast.Global: ("P4", "global; pass the value as an argument"),
    ast.Import: ("P4", "local import; import at module level"),
    ast.ImportFrom: ("P4", "local import; import at module level"),
    ast.Starred: ("P4", "unpacking with *; name each element"),
    ast.Match: ("P2", "match; use if and elif"),
    ast.AsyncFunctionDef: ("P2", "async def"),
    ast.Await: ("P2", "await"),
}


def breaches(node: ast.AST) -> Iterator[Breach]:
    if type(node) in _REFUSED:
        yield _REFUSED[type(node)]
    yield from _open_parser_limits(node)
    match node:
        case ast.Constant():
            yield from _literal(node.value)
        case ast.Dict(keys=keys):
            if None in keys:
                yield "P4", "unpacking with **; name each key"
            if any(_is_not_a_string(key) for key in keys):
                yield "P1", "dict key that is not a string; use a list, or string keys"
        case ast.For(target=ast.Tuple() | ast.List()):
            yield "P3", "tuple target in for; loop over one name and unpack it in the body"
        case ast.Tuple(ctx=ast.Store(), elts=targets) | ast.List(ctx=ast.Store(), elts=targets):
            if any(isinstance(target, ast.Subscript) for target in targets):
                yield "P3", "unpacking into a subscript; unpack into names first"
        case ast.keyword(arg=None):
            yield "P4", "unpacking with **; name each argument"
        case ast.Compare(ops=ops) if any(isinstance(op, ast.Is | ast.IsNot) for op in ops):
            yield "P5", "`is` or `is not`; write == or !="
        case ast.BinOp(op=ast.MatMult()):
            yield "P8", "the @ operator; use nisa.nc_matmul"
        case ast.FunctionDef(args=parameters):
            if parameters.vararg or parameters.kwarg:
                yield "P4", "*args or **kwargs; name each parameter"
            elif parameters.kwonlyargs:
                yield "P5", "bare * in a signature; remove it"


def _open_parser_limits(node: ast.AST) -> Iterator[Breach]:
    """What NKI's open-source parser, leanprover/KLR, refuses or mistranslates.

    It moves the `x[i]` of `x[i].name` into a statement of its own, ahead of any guard or loop.
    """
    guarded: list[ast.expr] = []
    match node:
        case ast.If(test=header) | ast.While(test=header) | ast.For(iter=header):
            guarded = [header]
        case ast.BoolOp(values=values):
            guarded = values[1:]
        case ast.IfExp(body=body, orelse=orelse):
            guarded = [body, orelse]
        case ast.Attribute(ctx=ast.Store(), value=ast.Attribute()):
            yield "P10", "assignment to a.b.c; give a.b a name first"
        case ast.Call(func=ast.Attribute(attr="insert")):
            yield "P10", "list.insert; build the list in order"
    for part in (part for expression in guarded for part in ast.walk(expression)):
        if isinstance(part, ast.Attribute) and not isinstance(part.value, ast.Name | ast.Attribute):
            where = "in a condition, a loop's header or a guarded branch"
            yield "P10", f"`{ast.unparse(part)}` {where}; name `{ast.unparse(part.value)}` first"
    if isinstance(node, ast.For | ast.While) and node.orelse:
        yield "P10", "else on a loop; set a flag"


def _literal(value: object) -> Iterator[Breach]:
    if isinstance(value, bytes | complex):
        yield "P1", f"{type(value).__name__} value; kernels have no such type"
    elif isinstance(value, int) and value >= 2**32:
        yield "P1", f"the integer {value:#x} does not fit 32 bits"
    elif isinstance(value, float) and value > _FLOAT32_MAX * (1 + 2**-25):
        yield "P1", f"the float {value} does not fit 32 bits"


def _is_not_a_string(key: ast.expr | None) -> bool:
    if isinstance(key, ast.Constant):
        return not isinstance(key.value, str)
    return isinstance(key, ast.Tuple | ast.UnaryOp)
