"""Small written operands, from which the tests of rules build one-line kernels."""

from simulator_tests.sim.harness import nisa, nl, psum, tile

ROWS = [[8, 16], [1, 8]]


def t(dtype="float32", value=1):
    return tile(16, 8, dtype=dtype, value=value)


def col(dtype="float32", value=1):
    return tile(16, 1, dtype=dtype, value=value)


def half(*shape):
    return tile(*shape, dtype="bfloat16")


def matmul(dst=None, left=None, right=None, **options):
    dst = psum(8, 8) if dst is None else dst
    nisa.nc_matmul(dst, t() if left is None else left, t() if right is None else right, **options)
    return dst


def written_psum():
    return matmul(psum(16, 8), tile(16, 16))


def rows(tensor, value=0, dtype="int32"):
    return tensor.ap(ROWS, vector_offset=col(dtype, value))


def offset(value=0):
    return tile(1, 1, dtype="int32", value=value)


def fp8(*shape, kind="e4m3"):
    return tile(*shape, dtype=f"float8_{kind}")


def loop(body, trips=2):
    nl.fori_loop(0, trips, lambda index: body(index) and None)
