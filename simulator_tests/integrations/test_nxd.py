"""The NxD Inference adapter, under a replay of that package's calls, against the reference."""

import functools
import sys
from types import ModuleType

import numpy as np
import pytest

from nkilib._host.arrays import to_numpy
from nkilib.errors import BackendError, ConfigError
from nkilib.reference import attention_block
from nkilib.sim.kernel import Kernel
from simulator_tests.layers.support import worst_token

torch = pytest.importorskip("torch")
nxd = pytest.importorskip("nkilib.integrations.nxd")
replay = pytest.importorskip("simulator_tests.integrations.nxd_replay")
fake_neuron = pytest.importorskip("simulator_tests.integrations.fake_neuron")

Q_HEADS, KV_HEADS, D, WINDOWS = 4, 2, 64, (128, None)
HIDDEN, PADDED = 224, 256  # padded with zeros; the output matrix is square, so a missed turn runs
AWS_KERNELS = {
    "fused_qkv": True,
    "qkv_kernel_enabled": True,
    "attn_block_tkg_nki_kernel_enabled": True,
}
IN_KERNEL = AWS_KERNELS | {"attn_block_tkg_nki_kernel_cache_update": True}


class Attention(nxd.NkiAttentionMixin, replay.NeuronGptOssAttention):
    pass


@pytest.fixture(autouse=True)
def _on_the_simulator(monkeypatch):
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    monkeypatch.setitem(sys.modules, "neuronx_distributed.parallel_layers.mappings", replay.Group)


def normal(seed, shape, deviation, padded_dim=None):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * deviation
    if padded_dim is not None:
        values.narrow(padded_dim, HIDDEN, PADDED - HIDDEN).zero_()
    return values.bfloat16()


def checkpoint(layer):
    seed, tensors = 100 * layer, {}
    for n, (name, heads) in enumerate((("q", Q_HEADS), ("k", KV_HEADS), ("v", KV_HEADS))):
        tensors[f"{name}_proj.weight"] = normal(seed + n, (heads * D, PADDED), 0.045, 1)
        tensors[f"{name}_proj.bias"] = normal(seed + 10 + n, (heads * D,), 0.05)
    tensors["o_proj.weight"] = normal(seed + 20, (PADDED, Q_HEADS * D), 0.06, 0)
    tensors["o_proj.bias"] = normal(seed + 21, (PADDED,), 0.02, 0)
    return tensors | {"sinks": normal(seed + 22, (Q_HEADS,), 1) + 2}


def norm(hidden):
    """Any change will do that shows when it is left out or made twice."""
    return hidden * -0.5


def states(sequence):
    return normal(1000 + sequence, (384, PADDED), 2, 1)


@functools.cache
def reference(layer, sequence):
    """A cold run over the whole sequence, on the unsharded checkpoint."""
    c = {name: to_numpy(tensor) for name, tensor in checkpoint(layer).items()}
    hidden = norm(states(sequence))[None]
    cos, sin = map(to_numpy, replay.rotary_emb(hidden, torch.arange(384)[None]))
    weight, bias = (np.concatenate([c[f"{x}_proj.{p}"] for x in "qkv"]) for p in ("weight", "bias"))
    empty = np.zeros((0, KV_HEADS, 1, D))
    return attention_block(
        to_numpy(hidden), weight.T, c["o_proj.weight"].T, empty, empty, np.zeros((1, 0), int),
        cos, sin, c["sinks"][None], np.zeros((1, 1), int), bias, c["o_proj.bias"], D**-0.5,
        WINDOWS[layer] or 0, 1, Q_HEADS, KV_HEADS, D,
    )  # fmt: skip


class Server:
    """One rank's models for prefill and decode, which share a cache. Checks every output."""

    def __init__(self, rows, group=None, rank=0, on_device=False, **settings):
        self.move = fake_neuron.to_device if on_device else lambda tensors: tensors
        self.config, self.group, self.rank = replay.neuron_config(**settings), group, rank
        for_decode = replay.neuron_config(**settings | {"sequence_parallel_enabled": False})
        self.prefill_layers, self.decode_layers = (
            [Attention(c, self.move(checkpoint(n)), w, group, rank) for n, w in enumerate(WINDOWS)]
            for c in (self.config, for_decode)
        )
        device = fake_neuron.DEVICE if on_device else "cpu"
        self.manager = replay.CacheManager(self.config, self.decode_layers, rows, device)
        self.sequences, self.lengths = [None] * rows, [0] * rows

    def _run(self, layers, hidden, positions, rows, bucket):
        tensors = self.move((hidden, positions, torch.tensor(rows)))
        return fake_neuron.to_host(replay.run_layers(layers, self.manager, norm, *tensors, bucket))

    def prefill(self, prompts, bucket):
        """`prompts` is {row: (sequence, length)}."""
        positions = torch.arange(bucket).repeat(len(prompts), 1)
        hidden = torch.stack([states(sequence)[:bucket] for sequence, _ in prompts.values()])
        for index, (row, (sequence, length)) in enumerate(prompts.items()):
            positions[index, length:], hidden[index, length:] = 1, states(99)[0]
            self.sequences[row], self.lengths[row] = sequence, length
        own = torch.arange(bucket)
        if self.config.sequence_parallel_enabled:
            own = own.chunk(self.group.size)[self.rank]
        outputs = self._run(self.prefill_layers, hidden[:, own], positions, list(prompts), bucket)
        for index, row in enumerate(prompts):
            real = own[own < self.lengths[row]]
            self._check([output[index, : len(real)] for output in outputs], row, real.numpy())

    def decode(self, steps, bucket=384):
        rows = list(range(len(self.lengths)))
        for _ in range(steps):
            hidden = torch.stack([states(self.sequences[r])[self.lengths[r]][None] for r in rows])
            positions = torch.tensor(self.lengths)[:, None]
            outputs = self._run(self.decode_layers, hidden, positions, rows, bucket)
            for row in rows:
                self._check([output[row] for output in outputs], row, [self.lengths[row]])
                self.lengths[row] += 1

    def _check(self, outputs, row, positions):
        for layer, output in enumerate(outputs):
            assert output.dtype == torch.bfloat16
            expected = reference(layer, self.sequences[row]).output[0, positions]
            assert worst_token(to_numpy(output), expected) < 0.02, (layer, row, positions)

    def check_caches(self):
        """The stock attention must find every key where it would have put it."""
        for layer, window in enumerate(WINDOWS):
            for row, length in enumerate(self.lengths):
                kept = np.arange(max(0, length - window + 1) if window else 0, length)
                slots = kept % (window - 1) if window else kept
                caches = fake_neuron.to_host(self.manager.caches[layer])
                _, *wanted = reference(layer, self.sequences[row])
                for cache, exact in zip(caches, wanted, strict=True):
                    assert worst_token(to_numpy(cache)[row, :, slots], exact[0, kept]) < 0.01


def serve(server):
    """Rows fill the ring, go round it once and twice, and one is taken over by a new request."""
    server.prefill({2: (0, 252)}, bucket=256)
    server.prefill({0: (1, 125)}, bucket=128)
    server.prefill({1: (2, 1)}, bucket=128)
    server.decode(4, bucket=256)
    server.prefill({2: (3, 40)}, bucket=64)
    server.decode(2)
    server.check_caches()


@pytest.mark.parametrize(
    "settings",
    [{}, {"fused_qkv": True}, IN_KERNEL, {"layer_boundary_markers": True}],
    ids=["defaults", "fused-qkv", "update-in-kernel", "layer-markers"],
)
def test_continuous_batching(settings):
    serve(Server(3, **settings))


@pytest.mark.parametrize("settings", [{}, IN_KERNEL], ids=["defaults", "update-in-kernel"])
def test_a_traced_graph_reads_no_value_and_uses_the_kernels_results(settings, monkeypatch):
    simulate, cores = Kernel.__call__, set()

    def call(kernel, **arguments):
        cores.add(kernel.lnc)
        return fake_neuron.as_graph_operation(functools.partial(simulate, kernel), arguments)

    monkeypatch.setattr(Kernel, "__call__", call)
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    with fake_neuron.NeuronRuntime():
        serve(Server(3, on_device=True, logical_nc_config=2, **settings))
    assert cores == {2}


def test_a_static_batch_decodes_to_the_last_slot():
    server = Server(3, is_continuous_batching=False)
    server.prefill({0: (0, 382), 1: (1, 127), 2: (2, 128)}, bucket=384)
    server.decode(2)
    server.check_caches()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, AWS_KERNELS),
        (2, {"rpl_reduce_dtype": torch.float32}),
        (2, IN_KERNEL | {"sequence_parallel_enabled": True}),
        (4, {"fused_qkv": True, "qkv_nki_kernel_enabled": True}),
    ],
    ids=["turned-weights", "two", "sequence-parallel", "replicated-kv"],
)
def test_every_rank_ends_with_the_whole_output(ranks, settings):
    group = replay.Group(ranks)

    def run(rank):
        server = Server(1, group, rank, **settings)
        server.prefill({0: (0, 200)}, bucket=256)
        server.decode(2)
        return server.decode_layers[0].num_heads

    assert group.run(run) == [Q_HEADS // ranks] * ranks


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "padding_side": "left",
        "cp_degree": 2,
        "attention_dp_degree": 2,
        "sliding_window_attention_dp_degree": 2,
        "speculation_length": 4,
        "windowed_context_encoding_size": 128,
        "token_generation_batches": [1, 2],
        "chunked_prefill_config": object(),
        "lora_config": object(),
        "max_length": 1000,
        "torch_dtype": torch.float16,
        **dict.fromkeys(("flash_decoding_enabled", "k_cache_transposed", "kv_cache_quant"), True),
        **dict.fromkeys(("is_prefix_caching", "is_block_kv_layout", "apply_seq_ids_mask"), True),
        **dict.fromkeys(("enable_fused_speculation", "is_eagle_draft", "is_medusa"), True),
        **dict.fromkeys(("qk_layernorm", "fused_rmsnorm_skip_gamma"), True),
        "qkv_kernel_fuse_residual_add": True,
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_is_refused_by_name_when_the_model_is_built(name, value):
    with pytest.raises(ConfigError, match=f"neuron_config.{name}"):
        Attention(replay.neuron_config(**{name: value}), checkpoint(0), 128)


@pytest.mark.parametrize(
    ("name", "value"), [("use_qk_norm", True), ("clip_qkv", 8.0), ("rotary_emb", None)]
)
def test_another_models_attention_is_refused(name, value):
    with pytest.raises(ConfigError, match=name):
        type("Other", (Attention,), {name: value})(replay.neuron_config(), checkpoint(0), 128)


def test_a_call_that_cannot_be_served_is_refused():
    server = Server(2)
    with pytest.raises(ConfigError, match="tkg_batch_size"):
        server._run(server.decode_layers, states(0)[None, :1], torch.tensor([[5]]), [1], 384)
    weight = server.prefill_layers[0].get_o_proj().o_proj.weight
    weight.data = weight.data.to(torch.float8_e4m3fn)
    with pytest.raises(ConfigError, match=r"o_proj\.weight is torch\.float8_e4m3fn.*not_convert"):
        server.prefill({0: (0, 5)}, bucket=128)


@pytest.fixture
def package(monkeypatch):
    """The two modules of NxD Inference that switching looks at."""
    root = "neuronx_distributed_inference"
    modeling, version = map(
        ModuleType, (f"{root}.models.gpt_oss.modeling_gpt_oss", f"{root}._version")
    )
    modeling.NeuronGptOssAttention, version.__version__ = replay.NeuronGptOssAttention, "0.9.123+a"
    for module in (modeling, version):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return modeling, version


@pytest.mark.filterwarnings("error")
def test_switching_on_twice_and_off_once(package):
    modeling, _ = package
    nxd.use_nki_attention()
    nxd.use_nki_attention()
    built = modeling.NeuronGptOssAttention(replay.neuron_config(), checkpoint(0), 128)
    assert isinstance(built, replay.NeuronGptOssAttention)
    assert type(built).forward is nxd.NkiAttentionMixin.forward
    for _ in range(2):
        nxd.use_stock_attention()
        assert modeling.NeuronGptOssAttention is replay.NeuronGptOssAttention


def test_another_version_is_a_warning(package):
    package[1].__version__ = "0.10.0"
    with pytest.warns(UserWarning, match=r"is 0\.10\.0, and the adapter follows 0\.9"):
        nxd.use_nki_attention()


def test_a_missing_package_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "neuronx_distributed_inference", None)
    with pytest.raises(BackendError, match=r"^[^\n]*environment with NxD Inference 0\.9[^\n]*$"):
        nxd.use_nki_attention()
