"""Runs a function in real processes that form a gloo group, on the loopback interface alone."""

import datetime
import importlib
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
}
_TIMEOUT = datetime.timedelta(minutes=10)


def run_on_ranks(module, function, ranks, folder):
    """Each rank's result of `module.function()`. They meet through a file, not a port."""
    import torch

    command = [sys.executable, "-m", __name__, module, function, str(folder), str(ranks)]
    environment = os.environ | LOOPBACK_ONLY | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([*command, str(rank)], cwd=ROOT, env=environment) for rank in range(ranks)
    ]
    try:
        assert [process.wait(_TIMEOUT.total_seconds()) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


def _be_a_rank(module, function, folder, ranks, rank):
    import torch

    store = Path(folder, "store").as_uri()
    torch.distributed.init_process_group("gloo", store, _TIMEOUT, int(ranks), int(rank))
    torch.save(getattr(importlib.import_module(module), function)(), Path(folder, f"{rank}.pt"))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
