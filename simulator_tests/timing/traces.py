"""Builds traces by hand, so that the timing rules are tested apart from the simulator."""

from dataclasses import replace

from nkilib.sim.timing import get_chip, replay
from nkilib.sim.trace import Access, Buffer, Instruction, Trace

ITEMSIZE = {"float32": 4, "int32": 4, "bfloat16": 2, "float8_e4m3": 1}


def tile(size, dtype="float32", space="sbuf", partitions=128, address=None):
    """An access to the whole of a new buffer."""
    itemsize = ITEMSIZE[dtype]
    buffer = Buffer(space, partitions, size * itemsize, address)
    return Access(buffer, 0, partitions, 0, size * itemsize, ((1, size),), dtype, itemsize)


def psum(size=512, dtype="float32", **options):
    return tile(size, dtype, "psum", **options)


def hbm(size, dtype="float32"):
    return tile(size, dtype, "hbm", partitions=1)


def view(whole, offset, *pattern):
    last = offset + sum(stride * (count - 1) for stride, count in pattern)
    start, stop = offset * whole.itemsize, (last + 1) * whole.itemsize
    return replace(whole, start=start, stop=stop, pattern=pattern)


def partitions(whole, first, count):
    return replace(whole, first_partition=first, partitions=count)


def op(name, engine, dst, /, *reads, line=1, **detail):
    writes = dst if isinstance(dst, tuple) else (dst,)
    return Instruction(name, engine, reads, writes, ("kernel.py", line), detail)


def copy(dst, src, engine="vector", **detail):
    return op("tensor_copy", engine, dst, src, **detail)


def activation(dst, src, function="copy", **detail):
    return op("activation", "scalar", dst, src, op=function, **detail)


def matmul(dst=None, moving=None, stationary=None, **detail):
    moving = moving or tile(512, "bfloat16")
    stationary = stationary or tile(128, moving.dtype)
    return op("nc_matmul", "tensor", dst or psum(), stationary, moving, **detail)


def load(dst, **detail):
    count = dst.partitions * (dst.stop - dst.start) // dst.itemsize
    return op("dma_copy", "dma", dst, hbm(count, dst.dtype), **detail)


def run(*programs, chip="trn1"):
    chip = get_chip(chip) if isinstance(chip, str) else chip
    return replay(Trace(chip.target, [list(program) for program in programs]), chip)


def step(profile, instruction):
    spans = (span for row in profile.timeline.values() for span in row)
    return next(span.step for span in spans if span.step.instruction is instruction)


def steps(*program, chip="trn1"):
    profile = run(program, chip=chip)
    return [step(profile, instruction) for instruction in program]


def overlap(first, second):
    return first.start_ns < second.end_ns and second.start_ns < first.end_ns
