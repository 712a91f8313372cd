"""The classes that kernels use: their rules, members and methods."""

import ast
from collections.abc import Iterator

from nkilib.check.kernels import is_jit
from nkilib.check.names import Definition, Names, Scope
from nkilib.check.syntax import Breach

_RECORD_BASE = "nki.language.NKIObject"
_ENUM_BASE = "enum.Enum"
_METHOD_DECORATORS = ("builtins.staticmethod", "builtins.property")


def class_breaches(names: Names, scope: Scope, node: ast.ClassDef) -> Iterator[Breach]:
    allowed = len(node.bases) == 1 and _derives(names, scope, node, _RECORD_BASE, _ENUM_BASE)
    if not allowed or node.keywords:
        yield "P6", f"class {node.name} must derive from nl.NKIObject alone, or from Enum"
    slots = "__slots__" in members(Definition(scope, node))
    for decorator in node.decorator_list:
        callee = decorator.func if isinstance(decorator, ast.Call) else decorator
        if not names.is_library(scope, callee, "dataclasses.dataclass", "enum.unique"):
            yield "P6", f"@{ast.unparse(callee)} on class {node.name}; only @dataclass is accepted"
        slots |= "slots=True" in map(ast.unparse, getattr(decorator, "keywords", ()))
    if slots:
        yield "P6", f"class {node.name} has slots; the compiler reads only the instance dict"


def decorator_breaches(names: Names, function: Definition) -> Iterator[Breach]:
    """Any decorator of one's own wraps the function in a closure."""
    for decorator in function.node.decorator_list:
        accepted = (
            is_jit(names, function.scope, decorator)
            or names.is_library(function.scope, decorator, *_METHOD_DECORATORS)
            or (isinstance(decorator, ast.Attribute) and decorator.attr == "setter")
        )
        if not accepted:
            yield "P4", f"the decorator @{ast.unparse(decorator)} is not known to compile"


def methods(record: Definition) -> list[Definition]:
    body = record.node.body
    return [Definition(record.scope, node) for node in body if isinstance(node, ast.FunctionDef)]


def members(record: Definition) -> set[str]:
    """Its methods and fields; a field may hold a function."""
    found = set(Scope(record.scope.source, record.node, None).bindings)
    for node in ast.walk(record.node):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(node.attr)
    return found


def visible_records(names: Names, scope: Scope) -> Iterator[Definition]:
    """The records that the module of `scope` defines or imports by name."""
    module = names.module_scope(scope.source)
    for name in [*module.bindings, *module.imports]:
        yield from annotated_records(names, module, ast.Name(name))


def annotated_records(names: Names, scope: Scope, annotation: ast.AST) -> Iterator[Definition]:
    """The records in an annotation such as `Tiles | None` or `"Tiles"`."""
    for node in ast.walk(annotation):
        quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
        symbol = names.resolve(scope, ast.Name(ast.literal_eval(node)) if quoted else node)
        if isinstance(symbol, Definition) and _is_record(names, symbol):
            yield symbol


def _is_record(names: Names, definition: Definition) -> bool:
    if names.version.traces_python:
        return isinstance(definition.node, ast.ClassDef)
    return _derives(names, definition.scope, definition.node, _RECORD_BASE)


def is_enum_member(names: Names, scope: Scope, node: ast.AST) -> bool:
    owner = names.resolve(scope, node.value) if isinstance(node, ast.Attribute) else None
    return isinstance(owner, Definition) and _derives(names, owner.scope, owner.node, _ENUM_BASE)


def _derives(names: Names, scope: Scope, node: ast.AST, *bases: str) -> bool:
    return isinstance(node, ast.ClassDef) and any(
        names.is_library(scope, base, *bases) for base in node.bases
    )
