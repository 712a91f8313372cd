"""NKI's enumerations and its record base class, under their documented names."""

import inspect
from enum import Enum
from typing import Any


class NKIObject:
    """The only base that a class used in a kernel may have."""

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # NKI takes `x = None` for a field. @dataclass would not, but keeps an existing __init__.
        if cls.__init__ is NKIObject.__init__ and not inspect.get_annotations(cls):
            cls.__init__ = NKIObject.__init__  # type: ignore[method-assign]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """As the compiler's: fields by position or name, None if absent, then __post_init__."""
        bases = reversed(type(self).__mro__)
        fields = list({name: None for base in bases for name in inspect.get_annotations(base)})
        if len(args) > len(fields):
            raise TypeError(f"{type(self).__name__} has {len(fields)} fields, not {len(args)}")
        absent = {name: None for name in fields if not hasattr(self, name)}
        for name, value in {**absent, **dict(zip(fields, args, strict=False)), **kwargs}.items():
            object.__setattr__(self, name, value)
        self.__post_init__()

    def __post_init__(self) -> None:
        pass


class MemoryRegion(Enum):
    sbuf = "sbuf"
    psum = "psum"
    private_hbm = "private_hbm"
    shared_hbm = "shared_hbm"


class engine(Enum):
    unknown = 0
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    vector = 5
    sync = 6


class reduce_cmd(Enum):
    idle = 0
    reset = 1
    reduce = 2
    reset_reduce = 3
    load_reduce = 4


class dge_mode(Enum):
    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class oob_mode(Enum):
    error = 0
    skip = 1


class matmul_perf_mode(Enum):
    none = "none"
    double_row = "double_row"


class nc_version(int, Enum):
    """Ordered, because AWS's kernels compare generations with >=."""

    gen2 = 2
    gen3 = 3
    gen4 = 4


class dma_engine(Enum):
    dma = 1
    gpsimd_dma = 2


SBUF, PSUM = MemoryRegion.sbuf, MemoryRegion.psum
PARTITIONS = 128
PSUM_BANKS = 8
PSUM_BANK_BYTES = 2048
