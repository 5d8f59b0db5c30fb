"""The model of the device with a lagging draft model, which checks every slot of that model's KV that a step reads."""

from fusegraph.core.cache_groups import FULL_ATTENTION
from fusegraph.core.step_plan import PAGE_TOKENS
from tests.scheduler.device import CAPACITY, Device


class DraftingDevice(Device):
    """The draft model's slot lies beside the target's, in the same block."""

    def run(self, plan):
        self.plan, self.pool = plan, list(self.shape.cuts).index(FULL_ATTENTION)
        assert sum(chunk.count for chunk in plan.catch_ups) <= CAPACITY.max_prefill_tokens
        assert plan.steps or not plan.catch_ups
        return super().run(plan)

    def catch_up(self, chunk):
        tokens = self.rows[chunk.row]["tokens"]
        if self.rows[chunk.row]["live"]:
            self.check_draft(chunk.row, chunk.start)
        for position in range(chunk.start, chunk.start + chunk.count):
            self.write(self.draft_slot(chunk.row, position), tokens[: position + 1] if position < len(tokens) else None)

    def round(self, row, steps):
        state = self.rows[row]
        last, drafts = len(state["tokens"]) - 1, state["live"] and steps and row not in self.plan.behind
        added = super().round(row, steps)
        if drafts:
            self.check_draft(row, last)
            for position in range(last, len(state["tokens"]) - 1):
                self.write(self.draft_slot(row, position), state["tokens"][: position + 1])
        return added

    def move(self, plan):
        """A store runs beside its step, so it gets nothing useful of what that step writes."""
        written = set(self.written_in_step)
        super().move(plan)
        for moves, direction in ((plan.from_host, -1), (plan.to_host, 1)):
            for move in (each for each in moves if each.pool == self.pool):
                for page, host_page in zip(move.device, move.host, strict=True):
                    for pair in zip(self.page(move.pool, page, 1), self.page(move.pool, host_page, -1), strict=True):
                        source, target = map(beside, pair[::direction])
                        self.write(target, None if source in written else self.blocks[source[1]][1].get(source[2]))

    def load(self, sequence):
        super().load(sequence)
        for position in range(sequence.published * PAGE_TOKENS, len(sequence.tokens)):
            self.write(self.draft_slot(sequence.row, position), sequence.tokens[: position + 1])

    def check_draft(self, row, end):
        for position in range(end):
            assert self.read(self.draft_slot(row, position)) == self.rows[row]["tokens"][: position + 1]

    def draft_slot(self, row, position):
        return beside(self.slots_of(row, position)[self.pool])


def beside(slot):
    group, block, place = slot
    return group, block, (*place, "draft")
