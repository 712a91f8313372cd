"""The attention layer: pads a step's tokens into kernel calls, and gathers what they return."""

import math
from itertools import accumulate
from typing import Any, NamedTuple

from nkilib._backend.own_kernels import swa_fused_cte, swa_fused_tkg
from nkilib._host.arrays import cast, is_torch
from nkilib._host.checks import real_number
from nkilib._host.devices import Place, on_host
from nkilib._host.dtypes import FP8, dtype_name
from nkilib._host.window import visible_count
from nkilib.cache import LayerView, LengthError, SpecError
from nkilib.cache.errors import WeightsError, require_floats
from nkilib.kernels.decode.plan import check_decode_instructions, most_decode_tokens
from nkilib.kernels.prefill.plan import check_instruction_limit
from nkilib.kernels.spec.geometry import geometry
from nkilib.kernels.spec.support import MAX_CONTEXT, SOFTMAXES
from nkilib.kernels.tile.hardware import TRANSPOSE_IDENTITY_BYTES
from nkilib.launch import Launcher, resolve
from nkilib.layers.buckets import Buckets, Call, plan_calls
from nkilib.layers.refusals import user_error
from nkilib.layers.weights import AttentionWeights


class _Tokens(NamedTuple):
    """A per-token input as a matrix, and the row at which each sequence starts."""

    rows: Any
    starts: list[int]

    def padded(self, call: Call, dtype: str) -> Any:
        """[batch, tokens, width]. Padding is zeros, never another sequence's rows."""
        array = Place.of(self.rows).zeros((call.batch, call.tokens, self.rows.shape[1]), dtype)
        for index, (row, start, stop) in enumerate(call.pieces):
            array[index, : stop - start] = self.rows[self.starts[row] :][start:stop]
        return array

    def store(self, call: Call, result: Any) -> None:
        """Take the real tokens of a kernel's result [batch, tokens, width]."""
        if is_torch(result) and not is_torch(self.rows):
            result = on_host(result)
        elif is_torch(self.rows) and not is_torch(result):
            result = Place.of(self.rows).put(result)
        for index, (row, start, stop) in enumerate(call.pieces):
            real = cast(result[index, : stop - start], dtype_name(self.rows.dtype))
            self.rows[self.starts[row] :][start:stop] = real

    def packed(self, counts: tuple[int, ...]) -> Any:
        """The rows without their padding."""
        if len(self.rows) == sum(counts):
            return self.rows
        spans = zip(self.starts, counts, strict=True)
        return self.rows[[row for start, count in spans for row in range(start, start + count)]]


class AttentionLayer:
    """QKV projection, RoPE, attention and output projection of one layer, for inference.

    Args:
        weights: The layer's weights, or one rank's share of them.
        scale: Multiplies the scores. None is 1 / sqrt(d_head).
        backend: A name that `nkilib.launch.resolve` takes, or a `Launcher` that it returned.
        buckets: The largest kernel calls to make.
        softmax: "exact", or "bounded" for a faster prefill; see `swa_fused_cte`.
    """

    def __init__(
        self,
        weights: AttentionWeights,
        *,
        scale: float | None = None,
        backend: str | Launcher | None = None,
        buckets: Buckets | None = None,
        softmax: str = "exact",
    ) -> None:
        if not isinstance(weights, AttentionWeights):
            raise WeightsError("weights", f"is a {type(weights).__name__}; pass AttentionWeights")
        number = weights.d_head**-0.5 if scale is None else real_number(scale)
        if number is None or not 0 < number < math.inf:
            raise SpecError("scale", f"is {scale!r}; it must be a positive number, or None")
        if not isinstance(buckets, Buckets | None):
            raise SpecError("buckets", f"is {buckets!r}; pass Buckets(...)")
        if not isinstance(softmax, str) or softmax not in SOFTMAXES:
            raise SpecError("softmax", f"is {softmax!r}; it must be exact or bounded")
        self.softmax = softmax
        self.weights = weights
        self.scale = number
        self.launcher = backend if isinstance(backend, Launcher) else resolve(backend)
        self.buckets = buckets or Buckets()

    def __call__(self, hidden: Any, cos: Any, sin: Any, view: LayerView) -> Any:
        """Attend for a step's new tokens, and write their K and V to the cache. Call it once.

        Args:
            hidden: [tokens, H] or [1, tokens, H], the step's sequences one after another; or
                [sequences, S, H], each padded on the right.
            cos: [.., d_head] in either arrangement, or [1, S, d_head] for all sequences alike.
            sin: Likewise.
            view: `step[i]`, which also gives the layer its window.

        Returns:
            An array or tensor like `hidden`, with zeros for its padding.
        """
        self._check_view(view)
        weights = self.weights
        inputs = _tokens("hidden", hidden, weights.hidden_size, view)
        waves = [
            _tokens(name, wave, weights.d_head, view, hidden)
            for name, wave in (("cos", cos), ("sin", sin))
        ]
        step = view.step
        output = Place.of(hidden).zeros(tuple(inputs.rows.shape), dtype_name(hidden.dtype))
        calls = plan_calls(step.counts, self.buckets, lambda c: self._fits(c, view), step._cuts)
        for call in calls:
            try:
                result = self._launch(call, view, inputs, *waves)
            except AssertionError as assertion:
                if error := user_error(assertion, view.layer):
                    raise error from assertion
                raise
            step._launched(view.layer, call.pieces, self.launcher.target)
            _Tokens(output, inputs.starts).store(call, result)
        output = self._combined(output)
        step.check_finite(_Tokens(output, inputs.starts).packed(step.counts))
        step._unfinished.discard(view.layer)
        return output.reshape(hidden.shape)

    def _combined(self, output: Any) -> Any:
        """The whole layer's output [tokens, H], given that of these weights."""
        return output

    def _check_view(self, view: LayerView) -> None:
        if not isinstance(view, LayerView):
            problem = f"is a {type(view).__name__}; pass step[i] of an AttentionKV layer"
            raise SpecError("view", problem)
        view.step._unfinished.add(view.layer)  # in case the caller swallows an error from here on
        weights, k, v = self.weights, view.k_cache, view.v_cache
        for field, held, needed in (
            ("kv_heads", k.shape[1], weights.num_kv_heads),
            ("head_dim", k.shape[3], weights.d_head),
            ("v_head_dim", v.shape[3], weights.d_head),
        ):
            if held != needed:
                problem = f"is {held} in the cache; the layer's weights need {needed}"
                raise SpecError(field, problem, view.layer)
        if k.dtype != v.dtype:
            problem = f"and v_quant give {k.dtype} and {v.dtype}; the kernels need one dtype"
            raise SpecError("k_quant", problem, view.layer)
        if dtype_name(k.dtype) not in ("bfloat16", *FP8):
            raise SpecError(
                "kv_dtype", f"is {k.dtype}; the kernels need bfloat16 or FP8", view.layer
            )
        _check_place("weights", weights.qkv_weight, view, WeightsError)
        longest = max(map(sum, zip(view.step.priors, view.step.counts, strict=True)))
        if visible_count(longest - 1, view.window) > MAX_CONTEXT:
            problem = (
                f"is {view.window} and a sequence has {longest} tokens; a query can see at most "
                f"{MAX_CONTEXT}, so shorten one of them"
            )
            raise LengthError("window", problem, view.layer)

    def _fits(self, call: Call, view: LayerView) -> bool:
        """Whether a call stays within SBUF, and under the compiler's limit on instructions."""
        w = self.weights
        tables, _ = view.step.launch_tables(view.layer, call.pieces, call.batch, call.tokens)
        capacity = tables.shape[1] * view.block_size
        sizes = (call.batch, call.tokens, w.hidden_size)
        heads = (w.num_q_heads, w.num_kv_heads, w.d_head)
        shape = geometry(sizes, heads, _sliding_window(view, tables), capacity)
        sbuf_bytes = self.launcher.target.sbuf_usable_bytes - TRANSPOSE_IDENTITY_BYTES
        if call.is_decode and call.batch * call.tokens > most_decode_tokens(shape, sbuf_bytes):
            return False
        try:
            (check_decode_instructions if call.is_decode else check_instruction_limit)(shape)
        except AssertionError as assertion:
            if user_error(assertion, view.layer) is None:
                raise
            return False
        return True

    def _launch(
        self, call: Call, view: LayerView, inputs: _Tokens, cos: _Tokens, sin: _Tokens
    ) -> Any:
        weights = self.weights
        tables, priors = view.step.launch_tables(view.layer, call.pieces, call.batch, call.tokens)
        sink = weights.sink
        if sink is not None and call.batch > 1:
            sink = sink[[0] * call.batch]
        return self.launcher(
            swa_fused_tkg if call.is_decode else swa_fused_cte,
            hidden_states=inputs.padded(call, "bfloat16"),
            qkv_weight=weights.qkv_weight,
            op_weight=weights.op_weight,
            k_cache=view.k_cache,
            v_cache=view.v_cache,
            block_tables=tables,
            cos_cache=cos.padded(call, "float32"),
            sin_cache=sin.padded(call, "float32"),
            sink=sink,
            prior_tokens=priors,
            qkv_bias=weights.qkv_bias,
            op_bias=weights.op_bias,
            scale=self.scale,
            sliding_window=_sliding_window(view, tables),
            block_size=view.block_size,
            num_q_heads=weights.num_q_heads,
            num_kv_heads=weights.num_kv_heads,
            d_head=weights.d_head,
            k_scale=view.k_scale,
            v_scale=view.v_scale,
            softmax=self.softmax,
        )[0]


def _sliding_window(view: LayerView, tables: Any) -> int:
    """Padding may widen a table past the kernels' limit, which no real token's view exceeds."""
    capacity = tables.shape[1] * view.block_size
    return MAX_CONTEXT if visible_count(capacity - 1, view.window) > MAX_CONTEXT else view.window


def _check_place(
    name: str, array: Any, view: LayerView, error: type[SpecError] = SpecError
) -> None:
    here, there = str(Place.of(array)), str(Place.of(view.k_cache))
    if here != there:
        raise error(name, f"is on {here}; move it to the cache's device, {there}", view.layer)


def _tokens(name: str, array: Any, width: int, view: LayerView, hidden: Any = None) -> _Tokens:
    """Find each sequence in `array`. A RoPE table is given `hidden`, to share a row as it does."""
    array = require_floats(name, array, view.layer)
    _check_place(name, array, view)
    counts, shape = view.step.counts, tuple(array.shape)
    batch, total, longest = len(counts), sum(counts), max(counts)
    is_shared = hidden is not None and hidden.ndim == 3 and len(hidden) > 1
    if is_shared and shape == (1, hidden.shape[1], width):
        starts = [0] * batch
    elif shape in ((total, width), (1, total, width)):
        starts = [0, *accumulate(counts[:-1])]
    elif len(shape) == 3 and (shape[0], shape[2]) == (batch, width) and shape[1] >= longest:
        starts = [row * shape[1] for row in range(batch)]
    else:
        problem = (
            f"has shape {shape}; for this step it must be {(total, width)}, or "
            f"{(batch, longest, width)} with padding on the right"
        )
        raise SpecError(name, problem, view.layer)
    return _Tokens(array.reshape(-1, width), starts)
