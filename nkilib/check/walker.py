"""Walks from kernels to all that they call, collecting findings on the way."""

import ast
from collections import deque
from collections.abc import Iterable

from nkilib._backend.nki_versions import NKI_06
from nkilib.check import api, library, records, syntax
from nkilib.check.findings import PARSER_RULES, Finding
from nkilib.check.kernels import is_jit
from nkilib.check.names import (
    Definition,
    Library,
    Missing,
    Names,
    Scope,
    Symbol,
    Variable,
    own_nodes,
)
from nkilib.check.tensors import Tensors, is_register

_LOOPS = ("nki.language.fori_loop", "nki.language.while_loop")
_CONTAINER_METHODS = {name for kind in (list, dict, str) for name in dir(kind) if name[0] != "_"}
_MUTATORS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_DEPENDS_ON = "nki.isa.NkiInstruction.depends_on"
_HOST_ONLY_FIELDS = ("annotation", "returns", "decorator_list")


class Walker:
    """Checks each reachable function once.

    Values have no types in source, so a record's method counts as reachable once its class has
    been mentioned and some reachable code uses an attribute of that name.
    """

    def __init__(self, names: Names) -> None:
        self.findings: set[Finding] = set()
        self.functions: set[Definition] = set()
        self._names = names
        self._version = names.version
        self._tensors = Tensors(names)
        self._tensor_attributes = api.tensor_attributes(names.version)
        self._kernel_scopes: set[Scope] = set()
        self._queue: deque[Definition] = deque()
        self._classes: set[Definition] = set()
        self._members: set[str] = set()  # of those classes
        self._globals: set[Variable] = set()
        self._attributes: set[str] = set()
        self._method_calls: list[tuple[Scope, ast.Call, str]] = []

    def walk(self, kernels: Iterable[Definition]) -> None:
        for kernel in kernels:
            self._reach(kernel)
        while self._queue:
            self._function(self._queue.popleft())
            if not self._queue:
                self._reach_methods()
        self._check_method_calls()

    def report(self, scope: Scope, node: ast.AST, breaches: Iterable[syntax.Breach]) -> None:
        for rule, message in breaches:
            if not (self._version.traces_python and rule in PARSER_RULES):
                line = getattr(node, "lineno", 1)
                self.findings.add(Finding(scope.source.path, line, rule, message))

    def _check_syntax(self, scope: Scope, node: ast.AST) -> None:
        if not self._version.traces_python:
            self.report(scope, node, syntax.breaches(node))
        elif isinstance(node, ast.Global):
            self.report(scope, node, [("P7", "global; a cached kernel will not assign again")])

    def _reach(self, definition: Definition) -> None:
        if isinstance(definition.node, ast.ClassDef):
            if definition not in self._classes:
                self._classes.add(definition)
                self._members |= records.members(definition)
                breaches = records.class_breaches(self._names, definition.scope, definition.node)
                self.report(definition.scope, definition.node, breaches)
                self._reach_annotated(definition.scope, definition.node)
                for base in definition.node.bases:
                    for record in records.annotated_records(self._names, definition.scope, base):
                        self._reach(record)
        elif definition not in self.functions:
            self.functions.add(definition)
            self._kernel_scopes.add(self._names.inner_scope(definition))
            self._queue.append(definition)

    def _reach_annotated(self, scope: Scope, node: ast.AST) -> None:
        """Records that the host builds show only in the annotations of parameters and fields."""
        for child in own_nodes(node):
            if isinstance(child, ast.arg | ast.AnnAssign) and child.annotation:
                for record in records.annotated_records(self._names, scope, child.annotation):
                    self._reach(record)

    def _reach_methods(self) -> None:
        for scope, _, method in self._method_calls:
            if not self._is_known_method(method):  # perhaps of a record that the host passes in
                for record in records.visible_records(self._names, scope):
                    if method in records.members(record):
                        self._reach(record)
        for record in self._classes.copy():
            for function in records.methods(record):
                if function.node.name in self._attributes or function.node.name[:2] == "__":
                    self._reach(function)

    def _is_known_method(self, name: str) -> bool:
        is_builtin = name in _CONTAINER_METHODS or name in self._tensor_attributes
        return is_builtin or name in self._members

    def _check_method_calls(self) -> None:
        for scope, call, method in self._method_calls:
            if method in self._members:
                continue
            if method == "depends_on":
                self._use(scope, call, Library(_DEPENDS_ON), call)
            elif self._version.traces_python:
                continue  # any Python object may own it
            elif self._is_known_method(method):
                self._tensor_call(scope, call, method)
            else:
                hint = api.suggestion(method, self._tensor_attributes)
                message = f"no tensor, list, dict, string or record has a method `{method}`{hint}"
                self.report(scope, call, [("API", message)])

    def _tensor_call(self, scope: Scope, call: ast.Call, method: str) -> None:
        dotted = f"nki.language.NkiTensor.{method}"
        self.report(scope, call, library.call_breaches(dotted, call, self._version))

    def _function(self, function: Definition) -> None:
        node, scope = function.node, self._names.inner_scope(function)
        self._check_syntax(scope, node)
        self.report(scope, node, records.decorator_breaches(self._names, function))
        self._reach_annotated(scope, node)
        self._children(scope, node)
        self._unique_names(scope, node.body, set(), repeated=False)

    def _children(self, scope: Scope, node: ast.AST) -> None:
        for field, value in ast.iter_fields(node):
            if field not in _HOST_ONLY_FIELDS:
                for child in value if isinstance(value, list) else [value]:
                    if isinstance(child, ast.AST):
                        self._visit(scope, child)

    def _visit(self, scope: Scope, node: ast.AST) -> None:
        if isinstance(node, ast.FunctionDef):
            self._nested_function(scope, node)
            return
        self._check_syntax(scope, node)
        self.report(scope, node, self._tensors.breaches(scope, node))
        self.report(scope, node, self._typed_breaches(scope, node))
        match node:
            case ast.Name(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                self._mention(scope, node, None)
            case ast.Call(func=ast.Name() | ast.Attribute() as callee):
                self._mention(scope, callee, node)
                for argument in (*node.args, *node.keywords):
                    self._visit(scope, argument)
            case ast.Lambda() if self._version.traces_python:
                self._lambda(scope, node)
            case ast.Lambda() | ast.ClassDef() | ast.AsyncFunctionDef() | ast.Raise():
                pass  # the parser refuses these whole; a class is reached where it is used
            case _:
                self._children(scope, node)

    def _lambda(self, scope: Scope, node: ast.Lambda) -> None:
        inner = self._names.lambda_scope(scope, node)
        self._kernel_scopes.add(inner)
        self._visit(inner, node.body)

    def _nested_function(self, scope: Scope, node: ast.FunctionDef) -> None:
        loop_arguments = [
            argument
            for call in own_nodes(scope.node)
            if isinstance(call, ast.Call) and self._names.is_library(scope, call.func, *_LOOPS)
            for argument in (*call.args, *(keyword.value for keyword in call.keywords))
        ]
        if not any(isinstance(a, ast.Name) and a.id == node.name for a in loop_arguments):
            message = "nested def that is not a fori_loop or while_loop body; move it out"
            self.report(scope, node, [("P3", message)])
        self._reach(Definition(scope, node))

    def _mention(self, scope: Scope, node: ast.Name | ast.Attribute, call: ast.Call | None) -> None:
        symbol = self._names.resolve(scope, node)
        if symbol is not None:
            self._use(scope, node, symbol, call)
        elif isinstance(node, ast.Attribute):
            self._visit(scope, node.value)
            self._attribute(scope, node, call)

    def _use(self, scope: Scope, node: ast.AST, symbol: Symbol, call: ast.Call | None) -> None:
        match symbol:
            case Library():
                self.report(scope, node, library.use_breaches(symbol, call, self._version))
            case Missing(reason):
                self.report(scope, node, [("REF", reason)])
            case Definition():
                if any(is_jit(self._names, symbol.scope, d) for d in symbol.node.decorator_list):
                    message = f"`{symbol.node.name}` has @nki.jit, which belongs on the entry only"
                    self.report(scope, node, [("P7", message)])
                self._reach(symbol)
            case Variable() if symbol.scope not in self._kernel_scopes:
                self._host_variable(scope, node, symbol)

    def _host_variable(self, scope: Scope, node: ast.AST, variable: Variable) -> None:
        """A module's constant is computed by Python, but its value enters the kernel."""
        if variable.scope.parent is not None:
            message = f"closure over `{variable.name}`; pass it as an argument"
            self.report(scope, node, [("P3", message)])
            return
        if variable.name in variable.scope.declared_global:
            message = f"reads `{variable.name}`, which a function reassigns; pass it as an argument"
            self.report(scope, node, [("P7", message)])
        if variable not in self._globals:
            self._globals.add(variable)
            for value in variable.values:
                self._host_value(variable.scope, value)

    def _host_value(self, scope: Scope, value: ast.AST) -> None:
        match value:
            case ast.Lambda():
                self._visit(scope, value)
            case ast.Constant() | ast.Set():
                self._check_syntax(scope, value)
            case ast.UnaryOp(operand=operand):
                self._host_value(scope, operand)
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Dict(values=items):
                self.report(scope, value, (b for b in syntax.breaches(value) if b[0] == "P1"))
                for item in items:
                    self._host_value(scope, item)
            case ast.Call(func=callee):
                made = self._names.resolve(scope, callee)
                if isinstance(made, Definition) and isinstance(made.node, ast.ClassDef):
                    self._reach(made)
            case ast.Name() | ast.Attribute():
                symbol = self._names.resolve(scope, value)
                if symbol and (not isinstance(symbol, Library) or symbol.within("nki")):
                    self._use(scope, value, symbol, None)

    def _attribute(self, scope: Scope, node: ast.Attribute, call: ast.Call | None) -> None:
        if not self._tensors.is_tensor(scope, node.value):
            self._attributes.add(node.attr)
            if call is not None:
                self._method_calls.append((scope, call, node.attr))
        elif node.attr not in self._tensor_attributes:
            hint = api.suggestion(node.attr, self._tensor_attributes)
            self.report(scope, node, [("API", f"tensors have no `{node.attr}`{hint}")])
        elif call is not None:
            self._tensor_call(scope, call, node.attr)

    def _typed_breaches(self, scope: Scope, node: ast.AST) -> Iterable[syntax.Breach]:
        """The rules that depend on what an operand is."""
        names = self._names
        match node:
            case ast.While(test=test) if is_register(names, scope, test):
                if self._version.traces_python:
                    yield (
                        "API",
                        f"NKI {self._version} has no while on a register; use nl.while_loop",
                    )
                elif self._version >= NKI_06:
                    yield "P9", "while on a register is deprecated; use nl.while_loop"
            case ast.With(items=items):
                for item in items:
                    manager = getattr(item.context_expr, "func", item.context_expr)
                    if not names.is_library(scope, manager, "nki.language.no_reorder"):
                        yield "P2", "with, on anything but nl.no_reorder()"
            case ast.Compare(left=left, ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]):
                if any(records.is_enum_member(names, scope, x) for x in (left, *node.comparators)):
                    yield "P1", "ordering of enum members; only == and != work"
            case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
                if any(records.is_enum_member(names, scope, x) for x in (left, right)):
                    yield "P1", "arithmetic on an enum member; only == and != work"
            case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                yield from self._mutation(scope, node.value)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _MUTATORS:
                yield from self._mutation(scope, owner)

    def _mutation(self, scope: Scope, owner: ast.expr) -> Iterable[syntax.Breach]:
        symbol = self._names.resolve(scope, owner)
        if isinstance(symbol, Variable) and symbol.scope.parent is None:
            yield (
                "P7",
                f"changes the module's `{symbol.name}`; a cached kernel will not do so again",
            )

    def _unique_names(
        self, scope: Scope, body: list[ast.stmt], seen: set[str], repeated: bool
    ) -> None:
        """Report a literal `name=` that is sure to be used twice. Branches may exclude that."""
        for statement in body:
            match statement:
                case ast.For() | ast.While():
                    self._unique_names(scope, statement.body, seen, repeated=True)
                case ast.Expr(value=ast.Call() as call) | ast.Assign(value=ast.Call() as call):
                    callee = self._names.resolve(scope, call.func)
                    name = next((k.value for k in call.keywords if k.arg == "name"), None)
                    is_nki = isinstance(callee, Library) and callee.within("nki")
                    if is_nki and isinstance(name, ast.Constant) and name.value:
                        if repeated or name.value in seen:
                            message = f"name={name.value!r} is used more than once"
                            self.report(scope, call, [("P7", message)])
                        seen.add(str(name.value))
