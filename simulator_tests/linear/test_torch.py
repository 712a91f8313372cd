"""The layers on torch tensors, against `torch.nn.functional`."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hw_tests.catalog import CHIPS
from nkilib._host.arrays import to_numpy
from nkilib.errors import ConfigError
from nkilib.launch import resolve
from nkilib.linear import Activation, Linear, LinearOptions, OutputQuant, QuantizedWeight

torch = pytest.importorskip("torch")
F = torch.nn.functional

FUNCTIONS = {
    None: lambda y: y,
    Activation.ReLU: F.relu,
    Activation.GELU: F.gelu,
    Activation.GELUTanh: partial(F.gelu, approximate="tanh"),
    Activation.SiLU: F.silu,
    Activation.Sigmoid: torch.sigmoid,
    Activation.Tanh: torch.tanh,
}
floats = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def _random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("activation", FUNCTIONS)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_results_match_torch(activation, data):
    draw = data.draw
    depth, out = draw(st.integers(1, 1300)), draw(st.integers(1, 1100))
    x = _random(draw(st.integers(1, 3)), draw(st.integers(1, 200)), depth).to(draw(floats))
    weight = dense = (_random(out, depth) / depth**0.5).to(draw(floats))
    if kind := draw(st.sampled_from([None, None, torch.int8, torch.float8_e4m3fn])):
        weight = QuantizedWeight.quantize(dense, kind, per_channel=draw(st.booleans()))
        dense = weight.codes.double() * torch.as_tensor(weight.scale)[:, None]
    bias = _random(out).to(draw(floats)) if draw(st.booleans()) else None
    options = LinearOptions(activation, draw(st.sampled_from(["packed", "borrowed", "auto"])))
    target, cores = draw(st.sampled_from(CHIPS))

    result = Linear.make(weight, bias, options=options)(
        x, launcher=resolve("simulator", target=target, cores=cores)
    )
    sums = F.linear(x.double(), dense.double(), None if bias is None else bias.double())
    assert result.dtype == x.dtype
    half_step = torch.finfo(x.dtype).eps / 2
    torch.testing.assert_close(
        result.double(), FUNCTIONS[activation](sums), rtol=half_step, atol=3e-5
    )


def test_the_result_is_of_the_inputs_kind():
    x, weight = _random(2, 9), _random(4, 9)
    assert isinstance(Linear.make(weight)(x.numpy()), np.ndarray)
    assert isinstance(Linear.make(weight.numpy())(x), torch.Tensor)
    assert Linear.make(weight.numpy())(x[:0]).size() == (0, 4)


def test_a_tied_head_follows_its_embedding(launches):
    embedding = torch.nn.Embedding(50, 24, dtype=torch.bfloat16)
    head = Linear.make(24, 50, LinearOptions(residency="borrowed")).share_weight(embedding.weight)
    x = _random(3, 24)
    head(x)
    assert launches[0].kwargs["weight"].ctypes.data == embedding.weight.data_ptr()
    embedding.weight.data = _random(50, 24).bfloat16()
    torch.testing.assert_close(head(x), F.linear(x, embedding.weight.float()))


def test_a_pinned_torch_dtype_casts_and_the_packed_weight_reads_back():
    weight = _random(4, 9)
    layer = Linear.make(weight, options=LinearOptions(dtype=torch.bfloat16))
    layer(_random(9))
    assert layer.weight.dtype == torch.bfloat16
    assert torch.equal(layer.weight, weight.bfloat16())


def test_w8a8_layers_chain_through_their_codes():
    x, up, down = _random(5, 300), _random(260, 300) / 17, _random(40, 260) / 16
    first = OutputQuant(0.02, torch.float8_e4m3fn, input_scale=torch.tensor(0.02))
    second = OutputQuant(0.03, torch.int8, input_scale=first.scale)
    quantize = partial(QuantizedWeight.quantize, dtype=torch.float8_e4m3fn)
    hidden = Linear.make(quantize(up), LinearOptions("relu", output_quant=first))(x)
    result = Linear.make(quantize(down), LinearOptions(output_quant=second))(hidden)
    assert (hidden.dtype, result.dtype) == (torch.float8_e4m3fn, torch.int8)
    expected = F.linear(F.relu(F.linear(x, up)), down)
    errors = (result * second.scale - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.08  # four roundings to E4M3, of about 2.7% each


# "meta" is the one device beside the CPU that every build of torch has.
@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray], ids=["torch", "numpy"])
def test_the_declared_placement_wins(kind):
    weight, bias = kind(_random(4, 9).numpy()), kind(_random(4).numpy())
    options = LinearOptions(device=torch.device("meta"), bias=True)
    for layer in (
        Linear.make(weight, bias, options),
        Linear.make(9, 4, options).bind(weight, bias),
    ):
        assert layer.device == "meta"
        assert layer.weight.is_meta and layer.bias.is_meta
    assert Linear.make(QuantizedWeight.quantize(weight), options=options).weight.codes.is_meta


def test_the_default_placement_is_the_weights_or_the_cpu():
    weight = _random(4, 9).to("meta")
    layer = Linear.make(weight, _random(4))
    assert layer.device == "meta"
    assert layer.weight is weight and layer.bias.is_meta
    with pytest.raises(ConfigError, match="the input is on cpu, but the layer is on meta"):
        layer(_random(9))
    with pytest.raises(ConfigError, match="cannot move a tensor from meta to device 'cpu'"):
        Linear.make(9, 4).bind(weight)


def test_a_placement_that_cannot_be_kept_is_refused():
    with pytest.raises(ConfigError, match="to device 'nowhere'"):
        Linear.make(_random(4, 9), options=LinearOptions(device="nowhere"))
    with pytest.raises(ConfigError, match="on cpu cannot be shared with a layer that is on device"):
        Linear.make(9, 4, LinearOptions(device="meta")).share_weight(_random(4, 9))


def test_a_device_gets_its_own_tensors_with_e4m3_as_bytes(monkeypatch):
    def kernel_stand_in(_, x, weight, **others):
        handed.extend([x, weight, *filter(torch.is_tensor, others.values())])
        return torch.empty(len(x), weight.shape[1], dtype=torch.uint8, device=x.device)

    handed = []
    weight = QuantizedWeight.quantize(_random(4, 9), torch.float8_e4m3fn)
    options = LinearOptions(device="meta", output_quant=OutputQuant(1, input_scale=1))
    layer = Linear.make(weight, _random(4), options)
    monkeypatch.setattr("nkilib._host.devices.moved", _blank_like)
    result = layer(
        torch.empty(2, 3, 9, device="meta").to(torch.float8_e4m3fn), launcher=kernel_stand_in
    )
    assert (result.is_meta, result.dtype, result.shape) == (True, torch.float8_e4m3fn, (2, 3, 4))
    assert [tensor.dtype for tensor in handed] == [torch.uint8] * 2 + [torch.float32] * 4
    assert all(tensor.is_meta for tensor in handed)


def _blank_like(tensor, device):
    """Stands in for a copy to the host: meta tensors hold no values."""
    return to_numpy(torch.zeros_like(tensor, device="cpu")) if torch.is_tensor(tensor) else tensor
