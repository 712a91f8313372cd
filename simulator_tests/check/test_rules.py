"""Each rule has code that trips it, on the right line, and accepted code trips none."""

import textwrap

import pytest

from nkilib.check import check

HEADER = """
import math
import os
from dataclasses import dataclass
from enum import Enum

import nki
import nki.isa as nisa
import nki.language as nl
import numpy as np
"""
KERNEL = """
@nki.jit
def kernel(x, n=1):
    t = nl.ndarray((128, 8), nl.float32)
"""


@pytest.fixture
def flagged(tmp_path):
    """Check a kernel body after some module-level code; give (rule, source line, message)s."""

    def run(body, before="", nki="0.6"):
        text = HEADER + before + "\n" + KERNEL + textwrap.indent(body, "    ") + "\n"
        (tmp_path / "sample.py").write_text(text)
        lines = text.splitlines()
        return [(f.rule, lines[f.line - 1], f.message) for f in check(tmp_path, nki=nki).findings]

    return run


RECORD = "@dataclass\nclass R(nl.NKIObject):\n    a: int = 1\n"
MODE = "class Mode(Enum):\n    A = 1\n    B = 2"

# The rule, the kernel's body, module-level code, and a word of the message.
# The offending line ends with "#!", unless the body is a single line and there is no other code.
REFUSED = [
    ("P1", "a = 1 << 3 | 0x1_0000_0000", "", "32 bits"),
    ("P1", "a = -1e39", "", "32 bits"),
    ("P1", "a = HUGE", "HUGE = -1e300 #!", "32 bits"),
    ("P1", "a = b'x'", "", "bytes"),
    ("P1", "a = {1: 2}", "", "dict key"),
    ("P1", "a = SIZES[n]", "SIZES = {1: 2} #!", "dict key"),
    ("P1", "a = n < Mode.B #!", MODE, "enum"),
    ("P1", "a = Mode.A + 1 #!", MODE, "enum"),
    ("P2", "match n: #!\n    case 1:\n        pass", "", "match"),
    ("P2", "with x: #!\n    pass", "", "with"),
    ("P3", "a = [i for i in range(n)]", "", "comprehension"),
    ("P3", "a = {str(i): i for i in range(n)}", "", "comprehension"),
    ("P3", "a = tuple(i for i in range(n))", "", "generator"),
    ("P3", "f()", "def f():\n    yield 1 #!", "yield"),
    ("P3", "for a, b in x: #!\n    pass", "", "tuple target"),
    ("P3", "def f(): #!\n    pass\nf()", "", "nested def"),
    ("P3", "class C: #!\n    pass", "", "nested class"),
    ("P3", "x[0], b = 1, 2", "", "subscript"),
    ("P3", "", "def make(m):\n    @nki.jit\n    def inner(x):\n        return m #!", "closure"),
    ("P4", "f = lambda a: a", "", "lambda"),
    ("P4", "f(1)", "f = lambda a: a #!", "lambda"),
    ("P4", "raise ValueError('no')", "", "assert"),
    ("P4", "try: #!\n    pass\nfinally:\n    pass", "", "try"),
    ("P4", "a = (b := 1)", "", ":="),
    ("P4", "a = n in {1, 2}", "", "set"),
    ("P4", "del t", "", "del"),
    ("P4", "global g", "", "global"),
    ("P4", "import math", "", "import"),
    ("P4", "from math import ceil", "", "import"),
    ("P4", "a = max(*x)", "", "*"),
    ("P4", "a, *b = x", "", "*"),
    ("P4", "nisa.memset(**x)", "", "**"),
    ("P4", "f()", "def f(*args): #!\n    pass", "*args"),
    ("P4", "f()", "def f(**kwargs): #!\n    pass", "**kwargs"),
    *(
        ("P4", f"a = {name}(x)", "", f"{name}()")
        for name in ("enumerate", "zip", "sum", "any", "all", "sorted", "getattr", "set")
    ),
    ("P4", "a = np.prod(x.shape)", "", "numpy.prod"),
    ("P4", "a = math.log(n)", "", "math.log"),
    ("P4", "f()", "from functools import cache\n@cache\ndef f(): #!\n    pass", "@cache"),
    ("P5", "f(a=1)", "def f(*, a): #!\n    pass", "bare *"),
    ("P5", "a = n is None", "", "=="),
    ("P5", "a = n is not None", "", "!="),
    ("P5", "nisa.dma_copy(dst=t, src=x, dge_mode=2)", "", "enum"),
    ("P5", "nisa.memset(t, 0, 1)", "", "engine=1"),
    ("P5", "a = nl.ndarray((1, 1), nl.int32, buffer='psum')", "", "nl.psum"),
    ("P5", "", "@nki.jit\ndef other(x, steps=[1]): #!\n    pass", "tuple"),
    ("P5", "", "def host(x):\n    kernel[2](x, n=[1, 2]) #!", "tuple"),
    ("P6", "C()", "class C: #!\n    pass", "NKIObject"),
    ("P6", "C()", RECORD + "class C(R): #!\n    pass", "NKIObject"),
    ("P6", "C()", "class C(nl.NKIObject, dict): #!\n    pass", "NKIObject"),
    ("P6", "C()", "@dataclass(slots=True)\nclass C(nl.NKIObject): #!\n    a: int", "slots"),
    ("P6", "C()", "class C(nl.NKIObject): #!\n    __slots__ = ()", "slots"),
    ("P7", "f() #!", "@nki.jit\ndef f():\n    pass", "entry only"),
    ("P7", "", "@nki.jit(mode='trace') #!\ndef f():\n    pass", "mode"),
    ("P7", "", "def f():\n    pass\ng = nki.jit(f, platform_target='trn1') #!", "platform_target"),
    ("P7", "a = os.environ['X']", "", "os.environ"),
    ("P7", "a = SIZE #!", "SIZE = 1\ndef grow():\n    global SIZE\n    SIZE += 1", "SIZE"),
    ("P7", "SEEN.append(n) #!", "SEEN = []", "SEEN"),
    ("P7", "for i in range(n):\n    nisa.memset(t, 0, name='a') #!", "", "more than once"),
    ("P7", "nisa.memset(t, 0, name='a')\nnisa.memset(t, 1, name='a') #!", "", "more than once"),
    ("P8", "a = nl.matmul(t, t, transpose_x=True)", "", "experimental"),
    ("P8", "t = t * 2", "", "arithmetic"),
    ("P8", "t *= 2", "", "arithmetic"),
    ("P8", "t[:, 0] += 1", "", "arithmetic"),
    ("P8", "t = -t", "", "arithmetic"),
    ("P8", "a = 0\na += t #!", "", "arithmetic"),
    ("P8", "a = nl.copy(t) + 1", "", "arithmetic"),
    ("P8", "a = None\nif n:\n    a = t\nb = 2 * a #!", "", "arithmetic"),
    ("P8", "a = (t if n else t[0]) + 1", "", "arithmetic"),
    ("P8", "x = x * 2 #!\nnisa.dma_copy(t, x[:, :8])", "", "arithmetic"),
    ("P8", "a = f() * 2 #!", "def f():\n    return nl.zeros((1, 1), nl.int32)", "arithmetic"),
    ("P8", "f(x)", "def f(y: nl.NkiTensor | None):\n    return y / 2 #!", "arithmetic"),
    ("P8", "a = t > n", "", "comparison"),
    ("P8", "a = t[0, 0] == 1", "", "comparison"),
    ("P8", "if n and not t: #!\n    pass", "", "condition"),
    ("P8", "if n or t: #!\n    pass", "", "condition"),
    ("P8", "a = t or n", "", "condition"),
    ("P8", "a = not t", "", "condition"),
    ("P8", "assert t", "", "condition"),
    ("P8", "a = nl.add(t, t)", "", "experimental"),
    ("P8", "a = t[:, 0] * 2", "", "arithmetic"),
    ("P8", "a = x @ x", "", "nc_matmul"),
    ("P8", "a = nisa.reciprocal(data=t)", "", "dst"),
    ("P9", "a = old.sbuf #!", "import neuronxcc.nki.language as old", "namespace"),
    ("P9", "", "from neuronxcc import nki as old\n@old.jit #!\ndef f():\n    pass", "namespace"),
    ("P9", "nisa.tensor_copy_dynamic_src(t, x)", "", "removed"),
    *(
        ("P9", f"a = nl.{kind}_range(n)", "", "deprecated")
        for kind in ("affine", "static", "sequential", "dynamic")
    ),
    ("P9", "r = nisa.register_alloc(1)\nwhile r: #!\n    pass", "", "while_loop"),
    ("P10", "if x[0].b: #!\n    pass", "", "name `x[0]` first"),
    ("P10", "for a in f().y: #!\n    pass", "def f():\n    pass", "f().y"),
    ("P10", "a = n and x[0].c", "", "guarded"),
    ("P10", "a = x[0].b if n else 1", "", "guarded"),
    ("P10", "x.b.c = 1", "", "a.b.c"),
    ("P10", "x.insert(0, 1)", "", "insert"),
    ("P10", "for a in x: #!\n    pass\nelse:\n    pass", "", "else"),
    ("API", "a = nl.matmul(t, t)", "", "transpose_x"),
    ("API", "a = nl.divide(t, t)", "", "does not compile"),
    ("API", "a = nl.fmod(t, t)", "", "does not compile"),
    ("API", "a = nl.power(t, 2)", "", "scalar exponent"),
    ("API", "nl.random_seed(1)", "", "tile"),
    ("API", "nisa.tensor_cpy(t, x)", "", "tensor_copy"),
    ("API", "a = nl.mgrid[0:2]", "", "mgrid"),
    ("API", "a = nisa.engine.pool", "", "pool"),
    ("API", "a = nl.tile_size.fmax", "", "fmax"),
    ("API", "a = WIDE #!", "WIDE = nl.float64", "float64"),
    ("API", "nisa.dma_copy(dst=t, src=x, mask=n)", "", "mask"),
    ("API", "nisa.memset(dst=t)", "", "value"),
    ("API", "a = nl.ds(1, 2, 3)", "", "too many"),
    ("API", "a = t.T", "", "`T`"),
    ("API", "a = t[0].reshape((1, 8)).astype(nl.int32)", "", "astype"),
    ("API", "a = x.broadcast_to((1, 8))", "", "broadcast"),
    ("API", "a = x.permute(axes=(0, 1))", "", "axes"),
    ("API", "a = t.reshape(128, 8)", "", "too many"),
    ("API", "f(x)", "def f(y: nl.NkiTensor):\n    y.copy() #!", "copy"),
    ("REF", "a = undefined", "", "undefined"),
    ("REF", "f() #!", "from no_such_module import f", "no_such_module"),
]


@pytest.mark.parametrize(
    ("rule", "body", "before", "word"), REFUSED, ids=[f"{r[0]}-{r[3]}" for r in REFUSED]
)
def test_refused(flagged, rule, body, before, word):
    ((found_rule, line, message),) = flagged(
        body if "#!" in before + body else body + " #!", before
    )
    assert found_rule == rule
    assert line.endswith("#!")
    assert word in message


ACCEPTED = {
    "builtins": ("a, b = divmod(abs(n), len(x.shape))\nprint(min(a, b), max(int(1.5), 2))", ""),
    "math": ("a = math.ceil(n / 2) + math.floor(math.sqrt(n)) * math.pi", ""),
    "limits": ("a = (0xFFFFFFFF, -3.4028235e38, float('-inf'), np.float32)", ""),
    "containers": (
        "a = [1]\na.append(2)\na.extend((3,))\nd = {'k': a.pop()}\n"
        "for k in d.keys():\n    d[k] = d.get(k) if k in d else None",
        "",
    ),
    "control": ("while n > 0:\n    n -= 1\n    if n == 2:\n        break\n    continue", ""),
    "assert": ("assert x != None, f'x is {x.shape} of {x.dtype}, not {n + 1}'", ""),
    "annotations": ("a: np.ndarray[int] | None = f(1)", "def f(a: os.PathLike) -> set:\n    pass"),
    "host-code": (
        "a = SIZES[0] + TOTAL",
        "SIZES = [2**i for i in range(3)]\nTOTAL = sum(SIZES)\n"
        "def host():\n    raise ValueError(lambda: np.zeros(3))",
    ),
    "record": ("r = R(a=2)\nr.a = r.twice()", RECORD + "    def twice(self):\n        return 2"),
    "host-method": ("R()", RECORD + "    def describe(self):\n        return sorted(vars(self))"),
    "like-a-view": ("R().select(k=1)", RECORD + "    def select(self, k):\n        return k"),
    "function-field": ("R(max).a(1, 2)", RECORD),
    "enum": ("a = n == Mode.A or nisa.get_nc_version() >= nisa.nc_version.gen3", MODE),
    "fori_loop": ("def body(i):\n    nisa.memset(t, n)\nnl.fori_loop(0, n, body_fun=body)", ""),
    "while_loop": ("def body(r):\n    return r\nnl.while_loop(nisa.register_alloc(1), body)", ""),
    "no_reorder": ("with nl.no_reorder():\n    nisa.memset(t, 0, engine=nisa.vector_engine)", ""),
    "ops-as-values": ("nisa.activation(t, nl.exp, t, reduce_op=nl.add)", ""),
    "views": ("t = t.reshape((128, 2, 4)).permute(dims=(0, 2, 1))\na = t.shape[0] * t.size", ""),
    "not-tensors": ("n = n * 2\nt = t.shape[0]\nt *= 2\na = x[0] * 2\nnisa.memset(x[1], 0)", ""),
    "loop-target": ("for t in range(n):\n    a = t * 2", ""),
    "absent-tensor": ("if t != None and t.is_contiguous():\n    pass", ""),
    "scalar-or-tensor": ("if isinstance(x, float):\n    a = x * 2\nelse:\n    nl.load(x)", ""),
    "shadowing": ("sum = f\nsum(nl.tile_size.pmax)", "def f(zip):\n    return zip + 1"),
    "names": ("for i in range(n):\n    nisa.memset(t, 0, name=f'a{i}')", ""),
}


@pytest.mark.parametrize(("body", "before"), ACCEPTED.values(), ids=ACCEPTED)
def test_accepted(flagged, body, before):
    assert flagged(body, before) == []


def test_a_loop_body_is_checked_too(flagged):
    ((rule, line, _),) = flagged("def body(i):\n    del i #!\nnl.fori_loop(0, n, body)")
    assert rule == "P4" and line.endswith("#!")


REDUCE = "nisa.tensor_scalar_reduce(t, t, nl.add, 1.0, nl.add"
ACCEPT = None
# The body, module-level code, and the rule that it breaks in 0.5, 0.6 and 0.7.
BY_VERSION = [
    ("a = [i for i in range(n)]", "", "P3", "P3", ACCEPT),
    ("a = n is None", "", "P5", "P5", ACCEPT),
    ("a = sorted(x.shape)", "", "P4", "P4", ACCEPT),
    ("a = n and x[0].c", "", "P10", "P10", ACCEPT),
    ("C().f()", RECORD + "class C(R):\n    def f(self):\n        pass", "P6", "P6", ACCEPT),
    ("a = np.eye(2) @ np.eye(2)", "", "P4 P8", "P4 P8", ACCEPT),
    ("a = t @ t", "", "P8", "P8", "P8"),
    ("t = t * 2", "", "P8", "P8", "P8"),
    ("a = os.environ['X']", "", "P7", "P7", "P7"),
    ("global g", "", "P4", "P4", "P7"),
    ("a = nl.copy(t)", "", "P8", ACCEPT, ACCEPT),
    ("def f(i):\n    pass\nnl.fori_loop(0, n, f)", "", "API", ACCEPT, ACCEPT),
    ("for i in nl.dynamic_range(n):\n    pass", "", ACCEPT, "P9", "API"),
    ("r = nisa.register_alloc(1)\nwhile r:\n    pass", "", ACCEPT, "P9", "API"),
    ("nisa.memset(t, 0).depends_on(x)", "", "API", ACCEPT, ACCEPT),
    ("nisa.memset(t, 0).depends_on(x, kind=nisa.dependency.runtime)", "", "API", "API", ACCEPT),
    (REDUCE + ")", "", "API", ACCEPT, ACCEPT),
    (REDUCE + ", None)", "", "API", ACCEPT, ACCEPT),
    (REDUCE + ", t, reduce_res_negate=True)", "", "API", ACCEPT, ACCEPT),
    ("nisa.activation(t, nl.exp, t, engine=nisa.engine.scalar)", "", "API", "API", ACCEPT),
    ("a = nl.tiles(t, tile_shape=(128, 4))[0, 1].data", "", "API", "API", ACCEPT),
    ("a = nl.tiles(t, (128, 4))", "", "API", "API", "API"),
    ("a = nisa.scalar_load(t) + 1", "", "API", "API", ACCEPT),
    ("a = nisa.dependency.never", "", "API", "API", "API"),
    # A tracer runs what the parser refuses whole, so the check goes on inside.
    ("f = lambda a: nisa.memset(a)", "", "P4", "P4", "API"),
    ("a = [nisa.memset(a) for a in x]", "", "API P3", "API P3", "API"),
    (
        "C().f()",
        "class B:\n def f(s):\n  nl.absent()\nclass C(B):\n pass",
        "API P6",
        "API P6",
        "API",
    ),
]


@pytest.mark.parametrize("case", BY_VERSION, ids=[case[0] for case in BY_VERSION])
def test_each_version_has_its_own_language_and_api(flagged, case):
    body, before, *expected = case
    found = [{rule for rule, _, _ in flagged(body, before, nki)} for nki in ("0.5", "0.6", "0.7")]
    assert [" ".join(sorted(rules)) or ACCEPT for rules in found] == expected


@pytest.mark.parametrize(("body", "before"), ACCEPTED.values(), ids=ACCEPTED)
def test_the_tracer_takes_what_the_parser_takes(flagged, body, before):
    assert flagged(body, before, "0.7") == []
