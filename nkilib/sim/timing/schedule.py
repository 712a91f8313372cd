"""Plays linked steps on the engines of every core, in time order."""

from collections import deque
from collections.abc import Hashable
from heapq import heappop, heappush
from itertools import count
from math import ceil, inf

from nkilib.sim.liveness import LiveRanges
from nkilib.sim.timing.banks import BankPool
from nkilib.sim.timing.chips import Chip
from nkilib.sim.timing.dma import DMA_ENGINES
from nkilib.sim.timing.steps import SEQUENCERS, Span, TimedStep, Transfer

# Queues and cores take turns descriptor by descriptor; turns this long come close at less cost.
_DMA_TURN_NS = 1000.0


class _Throttle:
    """Halves the Tensor engine's rate for one window after a window less than half busy."""

    def __init__(self, window_ns: float) -> None:
        self._window_ns = window_ns
        self._full_rate_from = 0.0
        self._recent: deque[tuple[float, float]] = deque()  # busy stretches, disjoint
        self._recent_ns = 0.0

    def slowdown(self, start: float, busy_ns: float) -> int:
        """Record an instruction and return the factor by which it is stretched."""
        recent, horizon = self._recent, start - self._window_ns
        while recent and recent[0][1] <= horizon:
            begin, end = recent.popleft()
            self._recent_ns -= end - begin
        in_window = self._recent_ns - (max(0.0, horizon - recent[0][0]) if recent else 0.0)
        if start >= self._full_rate_from and in_window < self._window_ns / 2:
            self._full_rate_from = start + self._window_ns
        factor = 2 if start < self._full_rate_from else 1
        begin, end = max(start, recent[-1][1]) if recent else start, start + factor * busy_ns
        if end > begin:
            recent.append((begin, end))
            self._recent_ns += end - begin
        return factor


class _Core:
    def __init__(self, steps: list[TimedStep], ranges: LiveRanges, chip: Chip) -> None:
        self.banks = BankPool(steps, ranges)
        self.sequencers = {name: _Sequencer(self) for name in SEQUENCERS}
        for step in steps:
            self.sequencers[step.cost.sequencer].program.append(step)
        self.dma_queues: dict[str, _DmaQueue] = {}
        self.dma_free_ns = [0.0] * DMA_ENGINES
        self.unit_free_ns: dict[Hashable, float] = {}
        self.table: str | None = None
        self.throttle = _Throttle(chip.throttle_window_ns) if chip.throttle_window_ns else None


class _Sequencer:
    """One engine's instruction stream."""

    def __init__(self, core: _Core) -> None:
        self.core = core
        self.program: list[TimedStep] = []
        self.oldest = 0  # position of the first step not yet started
        self.admitted = 0  # steps before this position are in the window or past it
        self.due: list[tuple[float, int]] = []  # heap of (ready time, position)
        self.ready: list[int] = []  # heap of positions
        self.free_ns = 0.0
        self.wake_ns = inf


class _DmaQueue:
    """Transfers whose descriptors exist, in the order in which they were made."""

    def __init__(self, core: _Core) -> None:
        self.core = core
        self.pending: deque[tuple[TimedStep, Transfer]] = deque()
        self.turns_taken = 0  # by the first of them
        self.wake_ns = inf


_Agent = _Sequencer | _DmaQueue | BankPool


class Scheduler:
    """A discrete-event simulation. `run` fills in every step's times."""

    def __init__(
        self, cores: list[list[TimedStep]], lifetimes: list[LiveRanges], chip: Chip
    ) -> None:
        self._chip = chip
        self._cores = [_Core(*core, chip) for core in zip(cores, lifetimes, strict=True)]
        self._events: list[tuple[float, int, _Agent]] = []
        self._tickets = count()
        self._now = 0.0
        self._hbm_free_ns = 0.0
        self._spans: list[Span] = []

    def run(self) -> list[Span]:
        """Return what kept each engine busy, and when."""
        for core in self._cores:
            for sequencer in core.sequencers.values():
                sequencer.free_ns = self._chip.launch_ns
                self._admit(sequencer)
        while self._events:
            now, _, agent = heappop(self._events)
            if now != agent.wake_ns:
                continue  # superseded by an earlier wake-up
            agent.wake_ns, self._now = inf, now
            if isinstance(agent, _Sequencer):
                self._issue(agent, now)
            elif isinstance(agent, _DmaQueue):
                self._move_data(agent, now)
            else:
                self._grant_banks(agent, now)
        return self._spans

    def _wake(self, agent: _Agent, time: float) -> None:
        if time < agent.wake_ns:
            agent.wake_ns = time
            heappush(self._events, (time, next(self._tickets), agent))

    def _offer(self, sequencer: _Sequencer, step: TimedStep) -> None:
        """Queue a step that is in the window and whose dependencies all have their times."""
        banks = sequencer.core.banks
        if step in banks.tiles_of and banks.withholds(step):
            self._wake(banks, max(step.ready_ns, self._now))
            return
        heappush(sequencer.due, (step.ready_ns, step.position))
        self._wake(sequencer, max(step.ready_ns, sequencer.free_ns))

    def _grant_banks(self, banks: BankPool, now: float) -> None:
        steps, retry_ns = banks.grant(now)
        for step in steps:
            self._offer(self._cores[step.core].sequencers[step.cost.sequencer], step)
        self._wake(banks, retry_ns)

    def _admit(self, sequencer: _Sequencer) -> None:
        """Slide the window up to the oldest step that has not started."""
        program, oldest = sequencer.program, sequencer.oldest
        while oldest < sequencer.admitted and program[oldest].start_ns >= 0:
            oldest += 1
        stop = min(len(program), oldest + self._chip.reorder_window)
        sequencer.oldest = oldest
        while sequencer.admitted < stop:
            step = program[sequencer.admitted]
            if step.position > oldest and "no_reorder" in step.instruction.detail:
                break
            sequencer.admitted += 1
            if not step.unmet:
                self._offer(sequencer, step)

    def _issue(self, sequencer: _Sequencer, now: float) -> None:
        """Start the oldest step in the window that is ready."""
        due, ready = sequencer.due, sequencer.ready
        while due and due[0][0] <= now:
            heappush(ready, heappop(due)[1])
        if ready:
            self._start(sequencer, sequencer.program[heappop(ready)], now)
            self._admit(sequencer)
        if ready:
            self._wake(sequencer, sequencer.free_ns)
        elif due:
            self._wake(sequencer, max(due[0][0], sequencer.free_ns))

    def _start(self, sequencer: _Sequencer, step: TimedStep, start: float) -> None:
        core, cost = sequencer.core, step.cost
        if cost.table and cost.table != core.table:
            # A table needs no data, so it loads while the engine would otherwise wait.
            core.table, loaded = cost.table, sequencer.free_ns + self._chip.table_switch_ns
            self._spans.append(Span(step, "scalar", sequencer.free_ns, loaded))
            if loaded > start:
                start, step.stall = loaded, "activation table"
        unit_free_ns = core.unit_free_ns
        for unit in cost.needs:
            if unit_free_ns.get(unit, 0.0) > start:
                start = unit_free_ns[unit]
                step.stall = (
                    unit if isinstance(unit, str) else "PSUM bank, shared with another engine"
                )
        slowdown = 1.0
        if step.instruction.engine == "tensor":
            # No source shows that idling earns credit against the limit, so it always applies.
            slowdown /= self._chip.tensor_rate_limit
            if core.throttle:
                slowdown *= core.throttle.slowdown(start, slowdown * cost.busy_ns)
        end = start + slowdown * cost.busy_ns
        for unit in cost.holds:
            unit_free_ns[unit] = max(end, unit_free_ns.get(unit, 0.0))
        step.start_ns, step.end_ns = start, end
        sequencer.free_ns = start + slowdown * cost.issue_ns

        if cost.transfer is None:
            self._spans.append(Span(step, cost.sequencer, start, end))
            self._finish(step, end + cost.result_ns)
            return
        self._spans.append(Span(step, cost.sequencer, start, sequencer.free_ns))
        if cost.transfer.queue not in core.dma_queues:
            core.dma_queues[cost.transfer.queue] = _DmaQueue(core)
        queue = core.dma_queues[cost.transfer.queue]
        queue.pending.append((step, cost.transfer))
        if len(queue.pending) == 1:
            self._wake(queue, end + self._chip.dma_lead_ns)

    def _move_data(self, queue: _DmaQueue, now: float) -> None:
        """Give the queue's first transfer one turn on its engines and on HBM."""
        chip, free_ns = self._chip, queue.core.dma_free_ns
        step, transfer = queue.pending[0]
        engines, turns = transfer.engines, max(1, ceil(transfer.engine_ns / _DMA_TURN_NS))
        start = max(now, *free_ns[engines])
        end = start + transfer.engine_ns / turns
        if transfer.hbm_bytes:
            hbm_ns = transfer.hbm_bytes / turns / chip.hbm_gb_per_s
            self._hbm_free_ns = max(self._hbm_free_ns, now) + hbm_ns
            end = max(end, self._hbm_free_ns)
        free_ns[engines] = [end] * (engines.stop - engines.start)
        self._spans.append(Span(step, "dma", start, end))

        queue.turns_taken += 1
        if queue.turns_taken < turns:
            self._wake(queue, end)
            return
        queue.turns_taken = 0
        queue.pending.popleft()
        if queue.pending:
            # Order holds per engine, so the next transfer may start at once on other engines.
            self._wake(queue, max(start, queue.pending[0][0].end_ns + chip.dma_lead_ns))
        self._finish(step, max(end + transfer.tail_ns, step.start_ns + chip.dma_latency_ns))

    def _finish(self, step: TimedStep, done_ns: float) -> None:
        """Tell the steps that wait for this one when they can go."""
        step.done_ns = done_ns
        cost, core = step.cost, self._cores[step.core]
        if step in core.banks.tiles_of:
            self._wake(core.banks, core.banks.finish(step))
        own = None if cost.transfer else core.sequencers[cost.sequencer]
        for waiting, own_ns in (
            (step.readers, step.end_ns + cost.forward_ns),
            (step.followers, step.end_ns),
        ):
            for later in waiting:
                sequencer = self._cores[later.core].sequencers[later.cost.sequencer]
                # Within one engine's pipeline no semaphore is needed.
                time = own_ns if sequencer is own and not later.cost.transfer else done_ns
                if time > later.ready_ns:
                    later.ready_ns, later.blocker = time, step
                later.unmet -= 1
                if not later.unmet and later.position < sequencer.admitted:
                    self._offer(sequencer, later)
            waiting.clear()
