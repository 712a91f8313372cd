"""Tells which expressions are sure to be tensors or registers. In doubt, the answer is no."""

import ast

from nkilib.check.library import TENSOR_MAKERS
from nkilib.check.names import Names, Scope, Variable

_QUERIES = ("is_contiguous", "is_indirect", "get_pattern")  # every other method returns a view


def is_tensor(
    names: Names, scope: Scope, node: ast.AST, assumed: tuple[Variable, ...] = ()
) -> bool:
    match node:
        case ast.Subscript(value=whole):
            return is_tensor(names, scope, whole, assumed)
        case ast.Call(func=callee) if names.is_library(scope, callee, *TENSOR_MAKERS):
            return True
        case ast.Call(func=ast.Attribute(value=whole, attr=method)):
            return method not in _QUERIES and is_tensor(names, scope, whole, assumed)
        case ast.arg(annotation=ast.expr() as annotation):
            return names.is_library(scope, annotation, "nki.language.NkiTensor")
        case ast.Name(ctx=ast.Load()):
            variable = names.resolve(scope, node)
            if not isinstance(variable, Variable):
                return False
            return variable in assumed or all(  # `t = t.reshape(...)` leaves t what it was
                is_tensor(names, variable.scope, value, (*assumed, variable))
                for value in variable.values
            )
    return False


def is_register(names: Names, scope: Scope, node: ast.AST) -> bool:
    variable = names.resolve(scope, node)
    return isinstance(variable, Variable) and all(
        isinstance(value, ast.Call)
        and names.is_library(variable.scope, value.func, "nki.isa.register_alloc")
        for value in variable.values
    )
