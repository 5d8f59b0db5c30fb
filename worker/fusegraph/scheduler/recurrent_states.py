"""Recurrent states, each in a block of the pool. Unlike KV they cannot be cut back, so work resumes only where one was
saved."""

from typing import NamedTuple

from fusegraph.errors import StaleState
from fusegraph.scheduler.blocks import Blocks
from fusegraph.scheduler.page_pool import WholeBlockPool

NO_SLOT = 0  # of a sequence that has no recurrent state


class Snapshot(NamedTuple):
    """A recurrent state that no step will change."""

    slot: int  # the number of its block
    generation: int  # of that block, when the state was put there
    position: int  # the tokens that it has seen


class RecurrentStates:
    """The running sequences' states, and the snapshots. Those are held, published and evicted as pages are, under the
    key of their last page."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.pool = WholeBlockPool(blocks)

    @property
    def held(self) -> int:
        return self.pool.held

    def take(self) -> int:
        """A slot for a new state, or `NO_SLOT` if no block is free."""
        return self.pool.take(1)[0] if self._blocks.free else NO_SLOT

    def snapshot(self, slot: int, position: int) -> Snapshot:
        return Snapshot(slot, self._blocks.generations[slot], position)

    def find(self, key: bytes, position: int) -> Snapshot | None:
        """The cached state after the page that has this key and ends at `position`."""
        slot = self.pool.find(key)
        return None if slot is None else self.snapshot(slot, position)

    def blocks_to_hold(self, saved: Snapshot | None) -> int:
        return 0 if saved is None else self.pool.blocks_needed(0, [saved.slot])

    def check(self, saved: Snapshot, session: str) -> None:
        if (now := self._blocks.generations[saved.slot]) != saved.generation:
            raise StaleState(
                f"The session {session!r} saved its state in generation {saved.generation} of slot {saved.slot}, "
                f"which is now in generation {now}. The session was reset; send the request again."
            )

    def publish(self, saved: Snapshot, key: bytes, tag: str | None) -> None:
        self.pool.publish(saved.slot, key, tag)

    def reuse(self, saved: Snapshot, tag: str | None) -> None:
        self.pool.reuse([saved.slot], tag)

    def hold(self, slot: int) -> None:
        if slot != NO_SLOT:
            self.pool.hold([slot])

    def release_slot(self, slot: int) -> None:
        if slot != NO_SLOT:
            self.pool.release([slot])

    def release(self, *states: Snapshot | None) -> None:
        for saved in states:
            if saved is not None and saved.generation == self._blocks.generations[saved.slot]:
                self.release_slot(saved.slot)
