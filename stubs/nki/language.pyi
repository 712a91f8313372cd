# The simulator builds `nki.language` from tables, which mypy cannot read, so the names are listed.

from typing import TypeAlias

from nkilib.sim.constants import MemoryRegion as MemoryRegion
from nkilib.sim.constants import NKIObject as NKIObject
from nkilib.sim.language.allocation import empty_like as empty_like
from nkilib.sim.language.allocation import full as full
from nkilib.sim.language.allocation import ndarray as ndarray
from nkilib.sim.language.allocation import ones as ones
from nkilib.sim.language.allocation import shared_constant as shared_constant
from nkilib.sim.language.allocation import shared_identity_matrix as shared_identity_matrix
from nkilib.sim.language.allocation import zeros as zeros
from nkilib.sim.language.allocation import zeros_like as zeros_like
from nkilib.sim.language.maths import OperatorFunction as _Operator
from nkilib.sim.language.maths import all as all
from nkilib.sim.language.maths import broadcast_to as broadcast_to
from nkilib.sim.language.maths import dropout as dropout
from nkilib.sim.language.maths import expand_dims as expand_dims
from nkilib.sim.language.maths import gather_flattened as gather_flattened
from nkilib.sim.language.maths import load as load
from nkilib.sim.language.maths import load_transpose2d as load_transpose2d
from nkilib.sim.language.maths import matmul as matmul
from nkilib.sim.language.maths import max as max
from nkilib.sim.language.maths import mean as mean
from nkilib.sim.language.maths import min as min
from nkilib.sim.language.maths import prod as prod
from nkilib.sim.language.maths import rand as rand
from nkilib.sim.language.maths import random_seed as random_seed
from nkilib.sim.language.maths import rms_norm as rms_norm
from nkilib.sim.language.maths import softmax as softmax
from nkilib.sim.language.maths import store as store
from nkilib.sim.language.maths import sum as sum
from nkilib.sim.language.maths import transpose as transpose
from nkilib.sim.language.maths import var as var
from nkilib.sim.language.maths import where as where
from nkilib.sim.language.program import device_print as device_print
from nkilib.sim.language.program import ds as ds
from nkilib.sim.language.program import dynamic_range as dynamic_range
from nkilib.sim.language.program import fori_loop as fori_loop
from nkilib.sim.language.program import is_hbm as is_hbm
from nkilib.sim.language.program import is_on_chip as is_on_chip
from nkilib.sim.language.program import is_psum as is_psum
from nkilib.sim.language.program import is_sbuf as is_sbuf
from nkilib.sim.language.program import no_reorder as no_reorder
from nkilib.sim.language.program import num_programs as num_programs
from nkilib.sim.language.program import program_id as program_id
from nkilib.sim.language.program import program_ndim as program_ndim
from nkilib.sim.language.program import static_range as static_range
from nkilib.sim.language.program import tile_size as tile_size
from nkilib.sim.language.program import while_loop as while_loop
from nkilib.sim.operators import Operator as Operator  # NKI has no name for this type
from nkilib.sim.tensor import NkiTensor as NkiTensor

affine_range = static_range
sequential_range = static_range

sbuf: MemoryRegion
psum: MemoryRegion
hbm: MemoryRegion
private_hbm: MemoryRegion
shared_hbm: MemoryRegion

DType: TypeAlias = str
bool_: DType
int8: DType
int16: DType
int32: DType
uint8: DType
uint16: DType
uint32: DType
float16: DType
float32: DType
tfloat32: DType
bfloat16: DType
float8_e4m3: DType
float8_e4m3fn: DType
float8_e5m2: DType
float8_e8m0fnu: DType
float8_e5m2_x4: DType
float8_e4m3fn_x4: DType
float4_e2m1fn_x4: DType

abs: _Operator
abs_max: _Operator
abs_min: _Operator
add: _Operator
arctan: _Operator
average: _Operator
bitwise_and: _Operator
bitwise_or: _Operator
bitwise_xor: _Operator
bypass: _Operator
ceil: _Operator
copy: _Operator
cos: _Operator
divide: _Operator
equal: _Operator
erf: _Operator
erf_dx: _Operator
exp: _Operator
floor: _Operator
fmod: _Operator
gelu: _Operator
gelu_apprx_sigmoid: _Operator
gelu_apprx_sigmoid_dx: _Operator
gelu_apprx_tanh: _Operator
gelu_dx: _Operator
greater: _Operator
greater_equal: _Operator
invert: _Operator
left_shift: _Operator
less: _Operator
less_equal: _Operator
log: _Operator
logical_and: _Operator
logical_not: _Operator
logical_or: _Operator
logical_xor: _Operator
maximum: _Operator
minimum: _Operator
mish: _Operator
mod: _Operator
multiply: _Operator
negative: _Operator
not_equal: _Operator
power: _Operator
prelu: _Operator
reciprocal: _Operator
relu: _Operator
right_shift: _Operator
rsqrt: _Operator
sigmoid: _Operator
sign: _Operator
silu: _Operator
silu_dx: _Operator
sin: _Operator
softplus: _Operator
sqrt: _Operator
square: _Operator
subtract: _Operator
tan: _Operator
tanh: _Operator
trunc: _Operator
