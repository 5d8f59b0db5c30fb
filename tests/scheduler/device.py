"""A model of the device, which checks every page and recurrent state that a step reads."""

from fusegraph.core.cache_groups import FULL_ATTENTION, RECURRENT, SlidingWindow
from fusegraph.core.pool_shape import Cut, PoolShape
from fusegraph.core.request import Capacity
from fusegraph.core.step_plan import PAGE_TOKENS, StepResult

END = 0
CAPACITY = Capacity(vocab_size=50, max_context_tokens=96, max_batch_size=4, max_prefill_tokens=24, eos_token_ids=(END,))
BYTES = 1200  # of a block
DENSE = PoolShape(BYTES, {FULL_ATTENTION: Cut()})
HYBRID = PoolShape(BYTES, {FULL_ATTENTION: Cut(3, 3)}, recurrent=True)
WINDOWED = PoolShape(BYTES, {FULL_ATTENTION: Cut(2, 2), SlidingWindow(20): Cut(1, 5)})
SHAPES = {
    "dense": DENSE,
    "hybrid": HYBRID,
    "windowed": WINDOWED,
    "only a window": PoolShape(BYTES, {SlidingWindow(17): Cut()}),
    "all kinds": PoolShape(
        BYTES, {FULL_ATTENTION: Cut(4, 8), SlidingWindow(1): Cut(2, 2), SlidingWindow(33): Cut()}, True
    ),
}


def following(tokens):
    return hash(tuple(tokens)) % CAPACITY.vocab_size


class Device:
    """A slot holds the whole prefix that its state was computed from, and so does a recurrent state.

    A write to a block destroys all that another group had there. The host's blocks have negative numbers.
    """

    def __init__(self, random, shape=DENSE, lookahead=0):
        self.random, self.shape, self.lookahead = random, shape, lookahead
        self.rows, self.tables, self.states, self.blocks = {}, {}, {}, {}
        self.read_in_step, self.written_in_step = set(), set()

    def run(self, plan):
        for admission in plan.admissions:
            self.rows[admission.row] = {"tokens": list(admission.tokens), "limit": admission.limit, "live": True}
            self.rows[admission.row]["ends"] = admission.stop_ids
            self.tables[admission.row] = {}
        for write in plan.page_writes:
            self.tables[write.row].update(enumerate(zip(*write.pages, strict=True), write.first))
        self.states |= {write.row: write for write in plan.state_writes}
        for copy in plan.restores:
            self.write((RECURRENT, copy.target, 0), self.read((RECURRENT, copy.source, 0)))
        self.read_in_step, self.written_in_step = set(), set()
        for chunk in plan.catch_ups:
            self.catch_up(chunk)
        results = []
        for chunk in plan.chunks:
            end, tokens = chunk.start + chunk.count, self.rows[chunk.row]["tokens"]
            self.compute(chunk.row, chunk.start, end)
            for slot, position in self.states[chunk.row].saves if self.shape.recurrent else ():
                assert chunk.start < position <= end
                self.write((RECURRENT, slot, 0), tokens[:position])
            results.append(self.append(chunk.row) if end == len(tokens) else [])
        results += [self.round(row, plan.steps) for row in plan.round_rows]
        self.move(plan)
        return StepResult(results, [0] * len(plan.round_rows))

    def catch_up(self, chunk):
        raise AssertionError("this device has no draft model")

    def move(self, plan):
        """Moves run beside their step, so neither may write to a page that the other uses."""
        if not plan.has_moves:
            return
        written, used = set(self.written_in_step), self.read_in_step | self.written_in_step
        owners = {block: group for group, block, _ in used}
        for moves, to_host in ((plan.from_host, False), (plan.to_host, True)):
            for move in moves:
                for page, host_page in zip(move.device, move.host, strict=True):
                    slots = self.page(move.pool, page, 1), self.page(move.pool, host_page, -1)
                    for here, there in zip(*slots, strict=True):
                        assert here not in (written if to_host else used) and owners.get(here[1], here[0]) == here[0]
                        self.write(there if to_host else here, self.read(here if to_host else there))

    def page(self, pool, page, sign):
        if pool == len(self.shape.cuts):
            return [(RECURRENT, sign * page, 0)]
        group, cut = list(self.shape.cuts.items())[pool]
        return [(group, sign * (page // cut.stride), (page, place)) for place in range(PAGE_TOKENS)]

    def load(self, sequence):
        """Write the state of a prompt into the room that it has, as a KV connector does."""
        self.tables[sequence.row] = dict(enumerate(zip(*sequence.pages.by_group, strict=True)))
        for position in range(sequence.published * PAGE_TOKENS, len(sequence.tokens)):
            for slot in self.slots_of(sequence.row, position):
                if slot[1] != 0:
                    self.write(slot, self.state_of(sequence.tokens, position))
        if self.shape.recurrent:
            self.write((RECURRENT, sequence.state_slot, 0), list(sequence.tokens))

    def write(self, slot, value):
        group, block, place = slot
        assert block != 0
        self.written_in_step.add(slot)
        if self.blocks.get(block, (None,))[0] != group:
            self.blocks[block] = group, {}
        self.blocks[block][1][place] = value

    def read(self, slot):
        group, block, place = slot
        owner, values = self.blocks[block]
        assert owner == group
        self.read_in_step.add(slot)
        return values[place]

    def round(self, row, steps):
        state, added = self.rows[row], []
        length = len(state["tokens"])
        for position in range(length - 1, min(length + steps + 1, state["limit"]) * state["live"]):
            for slot in self.slots_of(row, position):
                self.write(slot, "a rejected draft")
        for _ in range(self.random.randint(1, steps + 1)):
            if state["live"]:
                self.compute(row, len(state["tokens"]) - 1, len(state["tokens"]))
                added += self.append(row)
        return added

    def slots_of(self, row, position):
        """One in each paged group: the group, the block, and the place in it."""
        pairs = zip(self.shape.cuts.items(), self.tables[row][position // PAGE_TOKENS], strict=True)
        return [(group, page // cut.stride, (page, position % PAGE_TOKENS)) for (group, cut), page in pairs]

    def state_of(self, tokens, position):
        if position + self.lookahead < len(tokens):
            return tokens[: position + 1 + self.lookahead]
        return [*tokens, following(tokens)]

    def compute(self, row, start, end):
        tokens = self.rows[row]["tokens"]
        for position in range(start):
            for slot in self.slots_of(row, position):
                if position > start - getattr(slot[0], "window", start + 1):
                    assert self.read(slot) == self.state_of(tokens, position)
        if self.shape.recurrent:
            slot = RECURRENT, self.states[row].slot, 0
            assert start == 0 or self.read(slot) == tokens[:start]
            self.write(slot, tokens[:end])
        for position in range(start, end):
            for slot in self.slots_of(row, position):
                self.write(slot, self.state_of(tokens, position))

    def append(self, row):
        state = self.rows[row]
        state["tokens"].append(following(state["tokens"]))
        state["live"] = state["tokens"][-1] not in state["ends"] and len(state["tokens"]) < state["limit"]
        return state["tokens"][-1:]


def run(scheduler, device, *requests, until=lambda outputs: False):
    for request in requests:
        with scheduler.sessions.opening(request.session):
            scheduler.submit(request)
    outputs = []
    while (scheduler.running or scheduler.queued or scheduler.host.busy) and not until(outputs):
        if (plan := scheduler.plan(0)) is not None:
            outputs += scheduler.retire(device.run(plan))
    return outputs
