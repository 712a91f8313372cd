"""The free-memory budget, by which Auto and Borrowed decide whether a private copy may be kept."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from nkilib._host.devices import CPU

AUTO_PACK_MAX_FREE_FRACTION = 0.5
"""The largest share of a device's free memory that one layer's private copy may take."""

Probe = Callable[[str], int | None]

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
_log = logging.getLogger("nkilib.linear")


def _figure(file: Path, key: str) -> int | None:
    """The number after `key` in a file of names and numbers."""
    words = file.read_text().split()
    return int(words[words.index(key) + 1]) if key in words else None


def _free_on_host() -> int | None:
    """What Linux says is available, or what the container has left if that is less."""
    try:
        available_kib = _figure(_MEMINFO, "MemAvailable:")
    except OSError:
        return None
    if available_kib is None:
        return None
    try:
        limit, used = (
            int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current")
        )
        reclaimable = _figure(_CGROUP / "memory.stat", "inactive_file") or 0
    except (OSError, ValueError):  # no container, or its limit is "max"
        return available_kib * 1024
    return min(available_kib * 1024, max(0, limit - used + reclaimable))


def _free_on_xla(device: str) -> int | None:
    try:
        import torch
        from torch_xla.core import xla_model

        memory = xla_model.get_memory_info(torch.device(device))
        return memory["bytes_limit"] - memory["bytes_used"]
    except (ImportError, RuntimeError, KeyError):
        return None


def free_bytes(device: str) -> int | None:
    """The default probe. None means that the device does not tell."""
    if device == CPU:
        return _free_on_host()
    return _free_on_xla(device) if device.startswith("xla") else None


_probe: ContextVar[Probe] = ContextVar("memory_probe", default=free_bytes)


@contextlib.contextmanager
def use_memory_probe(probe: Probe) -> Iterator[None]:
    """Within the block, `probe(device)` gives a device's free bytes, or None if unknown."""
    token = _probe.set(probe)
    try:
        yield
    finally:
        _probe.reset(token)


def fits_budget(size: int, device: str) -> bool:
    free = _probe.get()(device)
    if free is None:
        _log.info("the free memory of %s is unknown; taking %d bytes to fit", device, size)
        return True
    return size <= AUTO_PACK_MAX_FREE_FRACTION * free
