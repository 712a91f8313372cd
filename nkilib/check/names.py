"""Works out, from source alone, what a name or a dotted name stands for."""

from __future__ import annotations

import ast
import builtins
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nkilib._backend.nki_versions import NkiVersion
from nkilib.check import api
from nkilib.check.sources import Source, Sources

# Packages that are judged by name. Their source is never kernel code.
_LIBRARIES = {"nki", "neuronxcc", "numpy", "ml_dtypes", "scipy", "torch", "jax"}
_LIBRARIES |= sys.stdlib_module_names

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_OWN_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@dataclass(frozen=True)
class Library:
    """A name in NKI, Python or a numerical library, such as `nki.isa.iota` or `builtins.len`."""

    dotted: str

    def within(self, package: str) -> bool:
        return f"{self.dotted}.".startswith(f"{package}.")


@dataclass(frozen=True)
class Definition:
    """A function or class, and the scope in which it is defined."""

    scope: Scope
    node: FunctionNode | ast.ClassDef


@dataclass(frozen=True)
class Variable:
    """A parameter or an assigned name."""

    scope: Scope
    name: str

    @property
    def values(self) -> list[ast.AST]:
        """Each expression assigned to it; for other bindings, the parameter or the target."""
        return self.scope.bindings[self.name]


@dataclass(frozen=True)
class Missing:
    """A name that leads nowhere."""

    reason: str


@dataclass(frozen=True)
class _Import:
    module: str
    level: int
    member: str | None


Symbol = Library | Definition | Variable | Missing | Source


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `node`, without entering nested functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _OWN_SCOPE):
            yield from own_nodes(child)


class Scope:
    """The names that one module or function binds."""

    def __init__(self, source: Source, node: ast.AST, parent: Scope | None) -> None:
        self.source, self.node, self.parent = source, node, parent
        self.bindings: dict[str, list[ast.AST]] = defaultdict(list)
        self.imports: dict[str, list[_Import]] = defaultdict(list)
        self.star_imports: list[_Import] = []
        assigned: dict[ast.AST, ast.AST] = {}
        for child in own_nodes(node):
            match child:
                case ast.Assign(targets=targets, value=value):
                    assigned.update(dict.fromkeys(targets, value))
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    assigned[target] = value
                case ast.AugAssign(target=ast.Name(id=name) as target, op=op, value=value):
                    assigned[target] = ast.BinOp(ast.Name(name, ast.Load()), op, value)
                case ast.Name(id=name, ctx=ast.Store()):
                    self.bindings[name].append(assigned.get(child, child))
                case ast.Import() | ast.ImportFrom():
                    self._bind_import(child)
                case ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                    self.bindings[name].append(child)
                case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                    self.bindings[name].append(child)
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self.bindings[child.name].append(child)

    @cached_property
    def declared_global(self) -> set[str]:
        """The names that some function below lists in a `global` statement."""
        statements = (node for node in ast.walk(self.node) if isinstance(node, ast.Global))
        return {name for statement in statements for name in statement.names}

    def _bind_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                self.imports[alias.asname or module].append(_Import(module, 0, None))
            elif alias.name == "*":
                self.star_imports.append(_Import(statement.module or "", statement.level, None))
            else:
                entry = _Import(statement.module or "", statement.level, alias.name)
                self.imports[alias.asname or alias.name].append(entry)


class Names:
    """Resolves names across modules, following imports, re-exports and plain aliases."""

    def __init__(self, sources: Sources, version: NkiVersion) -> None:
        self.version = version
        self._sources = sources
        self._scopes: dict[ast.AST, Scope] = {}
        self._in_progress: set[tuple[Scope, str]] = set()

    def module_scope(self, source: Source) -> Scope:
        return self._scope(source, source.tree, None)

    def inner_scope(self, function: Definition) -> Scope:
        return self._scope(function.scope.source, function.node, function.scope)

    def lambda_scope(self, scope: Scope, node: ast.Lambda) -> Scope:
        return self._scope(scope.source, node, scope)

    def _scope(self, source: Source, node: ast.AST, parent: Scope | None) -> Scope:
        if node not in self._scopes:
            self._scopes[node] = Scope(source, node, parent)
        return self._scopes[node]

    def resolve(self, scope: Scope, node: ast.AST) -> Symbol | None:
        """What `a` or `a.b.c` stands for; None for attributes of values, and other expressions."""
        if isinstance(node, ast.Name):
            return self.lookup(scope, node.id)
        if isinstance(node, ast.Attribute):
            return self._member(self.resolve(scope, node.value), node.attr)
        return None

    def is_library(self, scope: Scope, node: ast.AST, *dotted: str) -> bool:
        symbol = self.resolve(scope, node)
        return isinstance(symbol, Library) and symbol.dotted in dotted

    def lookup(self, scope: Scope | None, name: str) -> Symbol:
        while scope is not None:
            if symbol := self._bound(scope, name):
                return symbol
            scope = scope.parent
        if hasattr(builtins, name):
            return Library(f"builtins.{name}")
        return Missing(f"`{name}` is not defined")

    def _member(self, owner: Symbol | None, name: str) -> Symbol | None:
        match owner:
            case Library(dotted):
                return Library(f"{dotted}.{name}")
            case Source():
                found = self._bound(self.module_scope(owner), name)
                found = found or self._sources.submodule(owner, name)
                return found or Missing(f"{owner.path.name} does not define `{name}`")
            case Missing():
                return owner
        return None

    def _bound(self, scope: Scope, name: str) -> Symbol | None:
        if (scope, name) in self._in_progress:  # `from . import x` in a package, or a cycle
            return None
        self._in_progress.add((scope, name))
        try:
            return self._imported(scope, name) or self._assigned(scope, name)
        finally:
            self._in_progress.remove((scope, name))

    def _imported(self, scope: Scope, name: str) -> Symbol | None:
        """Of several imports of one name, as under try and except, the first that is found."""
        found = [self._follow(scope, entry) for entry in scope.imports.get(name, ())]
        return min(found, key=lambda symbol: isinstance(symbol, Missing), default=None)

    def _assigned(self, scope: Scope, name: str) -> Symbol | None:
        match scope.bindings.get(name):
            case [*_, ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() as node]:
                return Definition(scope, node)
            case [ast.Name(ctx=ast.Load()) | ast.Attribute() as alias]:
                target = self.resolve(scope, alias)
                is_code = isinstance(target, Library | Definition | Source)
                return target if is_code else Variable(scope, name)
            case [_, *_]:
                return Variable(scope, name)
        return self._starred(scope, name)

    def _starred(self, scope: Scope, name: str) -> Symbol | None:
        for entry in reversed(scope.star_imports):
            module = self._follow(scope, entry)
            if isinstance(module, Source) and (
                found := self._bound(self.module_scope(module), name)
            ):
                return found
            if isinstance(module, Library) and api.exists(f"{module.dotted}.{name}"):
                return self._member(module, name)
        return None

    def _follow(self, scope: Scope, entry: _Import) -> Symbol | None:
        module: Symbol
        if not entry.level and entry.module.partition(".")[0] in _LIBRARIES:
            module = Library(entry.module)
        else:
            source = self._sources.imported(scope.source, entry.module, entry.level)
            module = source or Missing(f"no source found for `{'.' * entry.level}{entry.module}`")
        return module if entry.member is None else self._member(module, entry.member)
