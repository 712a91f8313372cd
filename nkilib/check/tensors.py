"""Tells which expressions are sure to be tensors, and holds the rules for using them."""

import ast
from collections.abc import Iterator

from nkilib.check import api
from nkilib.check.library import returns_tensor
from nkilib.check.names import Definition, Library, Names, Scope, Variable, own_nodes
from nkilib.check.syntax import Breach

_QUERIES = ("is_contiguous", "is_indirect", "get_pattern")  # every other method returns a view
_TYPES = ("nki.language.NkiTensor", "nki.language.ndarray")  # AWS annotates with the second
_OPERANDS = ("dst", "src", "data", "data1", "data2", "stationary", "moving")
_TAKE_OTHER_OPERANDS = ("nki.isa.register_", "nki.isa.tensor_copy_predicated")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)

_Assumed = tuple[Variable | Definition, ...]


class Tensors:
    """Infers from all that a name is bound to, in any order. In doubt, the answer is no."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._others: set[Variable | Definition] = set()
        self._calls: dict[Scope, list[tuple[Library, ast.Call]]] = {}

    def breaches(self, scope: Scope, node: ast.AST) -> Iterator[Breach]:
        """Python's operators run while compiling, when a tensor has no values yet."""
        match node:
            case ast.BinOp(op=ast.MatMult()):
                if self.is_tensor(scope, node):
                    yield "P8", "the @ operator; use nisa.nc_matmul"
            case ast.BinOp() | ast.UnaryOp() if self.is_tensor(scope, node):
                yield "P8", "Python arithmetic on a tensor; use a nki.isa instruction"
            case ast.AugAssign(target=target, value=value):
                if self.is_tensor(scope, target) or self.is_tensor(scope, value):
                    yield "P8", "Python arithmetic on a tensor; use a nki.isa instruction"
            case ast.Compare(left=left, ops=[op], comparators=[right]):
                on_values = isinstance(op, _ORDERINGS) or _is_number(left) or _is_number(right)
                if on_values and (self.is_tensor(scope, left) or self.is_tensor(scope, right)):
                    yield "P8", "Python comparison of a tensor; use a nki.isa instruction"
            case _ if any(self.is_tensor(scope, term) for term in _tested(node)):
                yield "P8", "a tensor as a condition; to test for an absent one, write != None"

    def is_tensor(self, scope: Scope, node: ast.AST, assumed: _Assumed = ()) -> bool:
        def holds(inner: ast.AST) -> bool:
            return self.is_tensor(scope, inner, assumed)

        match node:
            case ast.Subscript(value=whole):
                return holds(whole)
            case ast.BinOp(left=left, right=right):
                return holds(left) or holds(right)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Invert(), operand=operand):
                return holds(operand)
            case ast.IfExp(body=body, orelse=orelse):
                return self._all_tensors(scope, [body, orelse], assumed)
            case ast.Call():
                return self._gives_tensor(scope, node, assumed)
            case ast.arg(annotation=annotation) if not self._is_type_tested(scope, node):
                return self._is_tensor_type(scope, annotation) or self._is_operand(scope, node)
            case ast.Name() if isinstance(variable := self._names.resolve(scope, node), Variable):
                # A target of `for` or of unpacking stands in `values` as itself: it is unknown.
                unknown = any(_is_target(value) for value in variable.values)
                return not unknown and self._infer(
                    variable, variable.scope, variable.values, assumed
                )
        return False

    def _infer(
        self, symbol: Variable | Definition, scope: Scope, values: list, assumed: _Assumed
    ) -> bool:
        if symbol in assumed:  # `t = t.reshape(...)` and `t = t * 2` leave t what it was
            return True
        if symbol not in self._others and not self._all_tensors(scope, values, (*assumed, symbol)):
            self._others.add(symbol)
        return symbol not in self._others

    def _all_tensors(self, scope: Scope, values: list, assumed: _Assumed) -> bool:
        present = [value for value in values if not _is_none(value)]
        return bool(present) and all(self.is_tensor(scope, value, assumed) for value in present)

    def _gives_tensor(self, scope: Scope, call: ast.Call, assumed: _Assumed) -> bool:
        callee = self._names.resolve(scope, call.func)
        match callee, call.func:
            case Library("nki.language.empty_like"), _ if self._names.version.traces_python:
                return any(self.is_tensor(scope, like, assumed) for like in call.args[:1])  # a grid
            case Library() as function, _:
                return returns_tensor(function)
            case Definition(node=ast.FunctionDef() as node) as function, _:
                results = [x.value for x in own_nodes(node) if isinstance(x, ast.Return)]
                return self._is_tensor_type(function.scope, node.returns) or self._infer(
                    function, self._names.inner_scope(function), results, assumed
                )
            case None, ast.Attribute(value=whole, attr=method):
                return method not in _QUERIES and self.is_tensor(scope, whole, assumed)
        return False

    def _is_tensor_type(self, scope: Scope, annotation: ast.AST | None) -> bool:
        if isinstance(annotation, ast.BinOp) and _is_none(annotation.right):
            annotation = annotation.left
        return annotation is not None and self._names.is_library(scope, annotation, *_TYPES)

    def _is_operand(self, scope: Scope, parameter: ast.arg) -> bool:
        """Whether the function gives this parameter to an instruction, whatever its caller does."""
        rebound = scope.bindings[parameter.arg]
        if not all(isinstance(value, ast.arg | ast.BinOp | ast.UnaryOp) for value in rebound):
            return False
        return any(
            _is_view_of(operand, parameter.arg)
            for callee, call in self._library_calls(scope)
            for operand in _operands(callee, call)
        )

    def _is_type_tested(self, scope: Scope, parameter: ast.arg) -> bool:
        return any(
            callee.dotted == "builtins.isinstance" and _is_view_of(value, parameter.arg)
            for callee, call in self._library_calls(scope)
            for value in call.args
        )

    def _library_calls(self, scope: Scope) -> list[tuple[Library, ast.Call]]:
        if scope not in self._calls:
            self._calls[scope] = [
                (callee, call)
                for call in own_nodes(scope.node)
                if isinstance(call, ast.Call)
                and isinstance(callee := self._names.resolve(scope, call.func), Library)
            ]
        return self._calls[scope]


def _operands(callee: Library, call: ast.Call) -> list[ast.expr]:
    signature = api.signature(callee.dotted) if callee.within("nki") else None
    if signature is None or callee.dotted.startswith(_TAKE_OTHER_OPERANDS):
        return []
    given = dict(zip(signature.parameters, call.args, strict=False))
    given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
    return [given[name] for name in _OPERANDS if name in given]


def _is_view_of(node: ast.AST, name: str) -> bool:
    """`x` or `x[i, j]`. With a single index, x may be a list."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
        node = node.value
    return isinstance(node, ast.Name) and node.id == name


def _tested(node: ast.AST) -> list[ast.expr]:
    """The values whose truth this node asks for."""
    match node:
        case ast.If() | ast.IfExp() | ast.While() | ast.Assert():
            terms = [node.test]
        case ast.UnaryOp(op=ast.Not()):
            terms = [node.operand]
        case ast.BoolOp():
            terms = node.values[:-1]
        case _:
            return []
    return [_last_term(term) for term in terms]


def _last_term(node: ast.expr) -> ast.expr:
    """`a or b` tests a itself, and leaves b to whatever tests the whole."""
    return _last_term(node.values[-1]) if isinstance(node, ast.BoolOp) else node


def _is_target(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _is_none(node: ast.AST | None) -> bool:
    return node is None or (isinstance(node, ast.Constant) and node.value is None)


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def is_register(names: Names, scope: Scope, node: ast.AST) -> bool:
    variable = names.resolve(scope, node)
    return isinstance(variable, Variable) and all(
        isinstance(value, ast.Call)
        and names.is_library(variable.scope, value.func, "nki.isa.register_alloc")
        for value in variable.values
    )
