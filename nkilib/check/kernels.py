"""Finds the kernels of a module, and holds the rules for how they are declared and launched."""

import ast
from collections.abc import Iterator

from nkilib.check.names import Definition, Names, Scope, own_nodes
from nkilib.check.syntax import Breach

_OLD_JIT = "neuronxcc.nki.jit"
_LIST_ARGUMENT = ("P5", "a list as a kernel argument; use a tuple")

Located = tuple[Scope, ast.AST, Breach]


def is_jit(names: Names, scope: Scope, node: ast.AST) -> bool:
    """Whether `node` is `nki.jit` or `nki.jit(option=...)`."""
    if isinstance(node, ast.Call) and not node.args:
        node = node.func
    return names.is_library(scope, node, "nki.jit", _OLD_JIT)


def find_kernels(names: Names, module: Scope) -> tuple[list[Definition], list[Located]]:
    """Return the functions under `@nki.jit` or passed to `nki.jit`, and their breaches."""
    nodes = list(_scoped_nodes(names, module))
    kernels: list[Definition] = []
    breaches: list[Located] = []
    for scope, node in nodes:
        for function, jit in _jitted(names, scope, node):
            kernels.append(function)
            breaches += [(scope, jit, breach) for breach in _jit_breaches(names, scope, jit)]
            breaches += [(function.scope, x, _LIST_ARGUMENT) for x in _list_defaults(function)]
    for scope, node in nodes:
        if isinstance(node, ast.Call) and _launched(names, scope, node.func) in kernels:
            arguments = (*node.args, *(keyword.value for keyword in node.keywords))
            breaches += [(scope, x, _LIST_ARGUMENT) for x in arguments if isinstance(x, ast.List)]
    return kernels, breaches


def _scoped_nodes(
    names: Names, scope: Scope, root: ast.AST | None = None
) -> Iterator[tuple[Scope, ast.AST]]:
    for node in own_nodes(root or scope.node):
        yield scope, node
        if isinstance(node, ast.FunctionDef):
            yield from _scoped_nodes(names, names.inner_scope(Definition(scope, node)))
        elif isinstance(node, ast.ClassDef):
            yield from _scoped_nodes(names, scope, node)


def _jitted(names: Names, scope: Scope, node: ast.AST) -> Iterator[tuple[Definition, ast.AST]]:
    match node:
        case ast.FunctionDef(decorator_list=decorators):
            yield from ((Definition(scope, node), d) for d in decorators if is_jit(names, scope, d))
        case ast.Call(func=jit, args=[argument]) if is_jit(names, scope, jit):
            function = names.resolve(scope, argument)
            if isinstance(function, Definition):
                yield function, jit if isinstance(jit, ast.Call) else node


def _jit_breaches(names: Names, scope: Scope, jit: ast.AST) -> Iterator[Breach]:
    if names.is_library(scope, getattr(jit, "func", jit), _OLD_JIT):
        yield "P9", f"{_OLD_JIT} is the old namespace; import nki instead"
    for keyword in getattr(jit, "keywords", ()):
        if keyword.arg in ("mode", "platform_target"):
            yield "P7", f"nki.jit no longer takes {keyword.arg}; remove it"


def _list_defaults(function: Definition) -> list[ast.List]:
    defaults = function.node.args.defaults if isinstance(function.node, ast.FunctionDef) else []
    return [default for default in defaults if isinstance(default, ast.List)]


def _launched(names: Names, scope: Scope, callee: ast.expr) -> object:
    """The function behind `kernel`, `kernel[2]` or `nki.simulate(kernel)`."""
    match callee:
        case ast.Subscript(value=inner):
            return _launched(names, scope, inner)
        case ast.Call(func=wrapper, args=[inner]) if names.is_library(
            scope, wrapper, "nki.simulate"
        ):
            return _launched(names, scope, inner)
    return names.resolve(scope, callee)
