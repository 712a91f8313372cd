"""A whole model's attention time: one layer of each kind is run, and counted for all its like."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from nkilib.bench.layer_step import Append, empty_cache, run_step
from nkilib.integrations._model_config import ModelConfig
from nkilib.layers.weights import heads_per_rank
from nkilib.timing import TimingLauncher
from nkilib.workload import Workload


@dataclass(frozen=True)
class Deployment:
    """A model, and how it is served."""

    model: ModelConfig
    ranks: int
    cache_dtype: str
    block_size: int
    softmax: str

    def layer(self, window: int) -> Workload:
        """The shape of one rank's share of a layer."""
        model = self.model
        q_heads, kv_heads = heads_per_rank(model.q_heads, model.kv_heads, self.ranks, "--tp")
        return Workload(
            hidden=model.hidden,
            q_heads=q_heads,
            kv_heads=kv_heads,
            d_head=model.d_head,
            window=window,
            block_size=self.block_size,
            cache_dtype=self.cache_dtype,
            qkv_bias=model.qkv_bias,
            op_bias=model.op_bias,
            sink=model.sink,
        )


@dataclass(frozen=True)
class Estimate:
    """One step through every layer, on one rank. A kind of layer is known by its window."""

    layer_us: Mapping[int, float]  # of one layer of each kind
    layer_counts: Mapping[int, int]
    roofline_us: float
    cache_bytes: int  # what the step's sequences need

    def kind_us(self, window: int) -> float:
        return self.layer_counts[window] * self.layer_us[window]

    @property
    def time_us(self) -> float:
        return sum(map(self.kind_us, self.layer_us))


def layer_counts(model: ModelConfig) -> Counter[int]:
    return Counter(model.windows)


def kind_name(window: int) -> str:
    return f"window {window}" if window else "full"


def estimate(launcher: TimingLauncher, deployment: Deployment, step: list[Append]) -> Estimate:
    counts = layer_counts(deployment.model)
    layer_us, roofline_us, cache_bytes = {}, 0.0, 0
    for window, count in counts.items():
        layer = deployment.layer(window)
        launcher.launches.clear()
        roofline_us += count * run_step(launcher, layer, step, deployment.softmax).time_us
        layer_us[window] = launcher.time_us
        cache_bytes += count * sum(empty_cache(layer, step).memory().values())
    return Estimate(layer_us, counts, roofline_us, cache_bytes)
