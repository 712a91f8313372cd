"""What the cores of one launch share, and the turns they take.

Only one core runs at a time. It runs until it needs the other, so every run is the same.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from nkilib._backend.nki_versions import NkiVersion
from nkilib.sim.context import running
from nkilib.sim.core import Core
from nkilib.sim.dataflow import Program
from nkilib.sim.errors import Source, violation
from nkilib.sim.reports import Reporter
from nkilib.sim.storage import Storage
from nkilib.sim.tensor import NkiTensor
from nkilib.targets import Target


class _Abandoned(BaseException):
    """Unwinds a core whose partner has failed."""


class LaunchState:
    def __init__(
        self,
        target: Target,
        cores: int,
        version: NkiVersion,
        assign: Callable[[NkiTensor, Any], None],
        *,
        strict: bool,
        compute: bool,
    ) -> None:
        self.version = version
        self.assign = assign  # `tensor[key] = value`, which issues instructions
        self.target = target
        self.cores = cores
        self.strict = strict
        self.compute = compute
        self.report = Reporter(strict)
        self.programs = [Program() for _ in range(cores)]
        self.shared_tensors: dict[object, NkiTensor] = {}
        self.allocated_at: dict[Storage, Source] = {}  # the kernel's own shared tensors
        self.shared_storages: list[Storage] = []
        self.has_exchanged = False  # the cores have used sendrecv
        self.mailboxes: dict[object, deque[Any]] = defaultdict(deque)
        self._turns = [threading.Semaphore(0) for _ in range(cores)]
        # What each core needs before it can go on; a finished core never can.
        self._ready: list[Callable[[], object]] = [lambda: True] * cores
        self._failure: BaseException | None = None

    def run(self, program: Callable[[], Any]) -> tuple[list[Core], list[Any]]:
        """Run `program` once on each core, and return the cores and their results."""
        cores = [Core(self, rank) for rank in range(self.cores)]
        results: list[Any] = [None] * self.cores

        def run_core(core: Core) -> None:
            token = running.set(core)
            try:
                if core.rank:
                    self._await_turn(core.rank)
                with np.errstate(all="ignore"):
                    results[core.rank] = program()
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                running.reset(token)
                self._ready[core.rank] = lambda: False
                self._turns[self.cores - 1 - core.rank].release()

        partners = [threading.Thread(target=run_core, args=(c,), daemon=True) for c in cores[1:]]
        for thread in partners:
            thread.start()
        run_core(cores[0])
        for thread in partners:
            thread.join()
        if self._failure is not None:
            raise self._failure
        return cores, results

    def order(self, storage: Storage) -> None:
        """Both cores have reached a barrier on a shared tensor, or the end: check for races."""
        if storage.history is not None:
            lenient = self.has_exchanged and not self.strict
            storage.history.order(storage.label, self.programs, self.report, lenient)

    def _await_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self._failure is not None:
            raise _Abandoned

    def receive(self, rank: int, channel: object, what: str) -> Any:
        """The next message for this core on a channel, letting the other core run until then."""
        mailbox = self.mailboxes[rank, channel]
        self._ready[rank] = lambda: mailbox
        while not mailbox:
            if not self._ready[1 - rank]():
                raise violation(
                    "I20",
                    f"core {rank} waits for a matching {what} that core {1 - rank} never runs",
                )
            self._turns[1 - rank].release()
            self._await_turn(rank)
        return mailbox.popleft()

    def send(self, rank: int, channel: object, message: Any) -> None:
        self.mailboxes[rank, channel].append(message)
