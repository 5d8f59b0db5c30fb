"""The training loop. Between log lines it reads nothing from the device, so the host can run ahead."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fusegraph.errors import FusegraphError
from fusegraph.kernels.activation.reference import soft_cap
from fusegraph.training.batches import TrainingBatch
from fusegraph.training.fusion import fused
from fusegraph.training.head import TrainableHead, TrainingDrafts
from fusegraph.training.muon import Muon
from fusegraph.training.recipe import Recipe
from fusegraph.training.teacher import Teacher

log = logging.getLogger(__name__)

_TEACHER_TEMPERATURE = 0.7  # below 1, because most drafts are the head's first choice
_CUTS = 3  # in one update. Neighbouring blocks teach nearly the same, so more text is worth more than more cuts
_WEIGHT_DECAY = 0.1
_WARM_UP_UPDATES, _WARM_UP_SHARE = 200, 0.05  # whichever is over first
_LOG_LINES = 10
_PROGRESS_UNITS = 1000


class Trainer:
    """Trains a head to predict the target's next-token distribution, and estimates how well it drafts."""

    def __init__(self, head: TrainableHead, teacher: Teacher, vocabulary: Tensor, recipe: Recipe) -> None:
        self._head, self._teacher, self._vocabulary, self._recipe = head, teacher, vocabulary, recipe
        self._parameters = list(head.parameters())
        self._optimizers = _optimizers(head)
        self._chance = random.Random(recipe.seed)

    def fit(
        self, batches: list[TrainingBatch], held_out: list[TrainingBatch], progress: Callable[[int, int], None]
    ) -> None:
        """Trains until the time or the epochs run out. The rate falls to zero by then, so any run ends settled."""
        seconds, epochs = self._recipe.limits
        batch_tokens = max(len(batch.tokens) * batch.width for batch in batches)
        usual_rate = self._head.rate_scale * batch_tokens**0.5 / self._head.config.hidden_size
        peak_rate = self._recipe.learning_rate or usual_rate
        self._update(max(batches, key=lambda batch: len(batch.scored)), 0.0)  # compiles, before the clock starts
        self._teacher.start_keeping()
        began = logged_at = time.monotonic()
        done, lines, tokens = 0.0, 0, 0
        for updates, batch in enumerate(_shuffled_forever(batches, self._chance), 1):
            warmth = min(max(updates / _WARM_UP_UPDATES, done / _WARM_UP_SHARE), 1)
            logits, taught = self._update(batch, peak_rate * warmth * (1 - done))
            tokens += len(batch.scored)
            done = min(max((time.monotonic() - began) / seconds, updates / (epochs * len(batches))), 1)
            if int(done * _LOG_LINES) > lines:
                lines = int(done * _LOG_LINES)
                loss, accuracy = _judge(logits, taught)
                if not (math.isfinite(loss) and all(each.isfinite().all() for each in self._parameters)):
                    raise FusegraphError(f"Training diverged. Set --learning-rate below {peak_rate:.2g}.")
                log.info(
                    "Update %d, epoch %.1f: %.0f tokens/s, loss %.3f, accuracy %.0f%%, held out %.2f a round",
                    updates,
                    updates / len(batches),
                    tokens / (time.monotonic() - logged_at),
                    loss,
                    100 * accuracy,
                    self.estimate(held_out)[0],
                )
                logged_at, tokens = time.monotonic(), 0
            del logits, taught
            progress(int(done * _PROGRESS_UNITS), _PROGRESS_UNITS)
            if done == 1:
                break
        if updates < len(batches) and seconds < math.inf:
            log.warning("Training saw only %.0f%% of the answers. Raise --seconds", 100 * updates / len(batches))

    @torch.no_grad()
    def estimate(self, batches: list[TrainingBatch]) -> tuple[float, list[float]]:
        """The tokens a round, and each step's accuracy, if these greedy answers were decoded with the head."""
        hits = [each for batch in batches for each in self._hits(batch).cpu().split(batch.spans, 1)]
        rounds = [accepted for each in hits for accepted in accepted_runs(each.tolist())]
        return 1 + sum(rounds) / len(rounds), torch.cat(hits, 1).float().mean(1).tolist()

    def _hits(self, batch: TrainingBatch) -> Tensor:
        """`[steps, scored]`: whether each step drafts each token rightly."""
        aux = self._teacher(batch).aux
        hits = aux.new_zeros(len(batch.scored), self._head.steps + 1, dtype=torch.bool)
        for cut in range(self._head.cuts):
            logits, steps = self._drafts(batch, aux, range(cut, cut + 1))
            hits.scatter_(1, steps, self._right(batch, logits))
        return hits[:, :-1].T

    def _drafts(self, batch: TrainingBatch, aux: Tensor, cuts: range) -> TrainingDrafts:
        with torch.autocast(aux.device.type, torch.bfloat16, enabled=aux.dtype == torch.bfloat16):
            return self._head.drafts(batch, aux, cuts)

    def _update(self, batch: TrainingBatch, rate: float) -> tuple[Tensor, Tensor]:
        """Returns the head's logits and the target's."""
        features = self._teacher(batch)
        taught = functional.linear(features.final, self._head.output_head)
        if self._teacher.logit_cap is not None:
            soft_cap(taught, self._teacher.logit_cap)
        cuts, first = self._head.cuts, self._chance.randrange(self._head.cuts)
        drafts = self._drafts(batch, features.aux, range(first, first + cuts, -(-cuts // _CUTS)))
        logits = drafts.logits.detach()
        weights = self._head.loss_weights(drafts.steps, self._right(batch, logits))
        drafts.logits.backward(_gradient(logits, taught, weights / weights.numel()))
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        return logits, taught

    def _right(self, batch: TrainingBatch, logits: Tensor) -> Tensor:
        """`[scored, drafts]`: whether each draft is the answer's next token."""
        following = batch.tokens[:, 1 : batch.width + 1].flatten()[batch.scored]
        return self._vocabulary[logits.argmax(-1)] == following[:, None]


def _optimizers(head: TrainableHead) -> list[torch.optim.Optimizer]:
    for_muon = head.muon_matrices()
    others = [each for each in head.parameters() if not any(each is matrix for matrix in for_muon)]
    groups = [
        {"params": [each for each in others if each.dim() == 2], "weight_decay": _WEIGHT_DECAY},
        {"params": [each for each in others if each.dim() == 1], "weight_decay": 0.0},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    return [adam, Muon(for_muon, _WEIGHT_DECAY)] if for_muon else [adam]


def _wanted(taught: Tensor) -> Tensor:
    return (taught / _TEACHER_TEMPERATURE).softmax(-1)


@fused
def _gradient(logits: Tensor, taught: Tensor, weights: Tensor) -> Tensor:
    """The cross-entropy's gradient, without the loss itself, which would take more passes over the logits."""
    return logits.softmax(-1).sub_(_wanted(taught)[:, None]).mul_(weights[..., None])


def _judge(logits: Tensor, taught: Tensor) -> tuple[float, float]:
    """One batch's cross-entropy, and how often a draft is the target's first choice."""
    wanted = _wanted(taught).float()
    loss = sum(float(functional.cross_entropy(each.float(), wanted)) for each in logits.unbind(1)) / logits.shape[1]
    return loss, float((logits.argmax(-1) == taught.argmax(-1, keepdim=True)).float().mean())


def accepted_runs(hits: list[list[bool]]) -> Iterator[int]:
    """The drafts that each round of one answer accepts. `hits[step][i]`: whether that step drafts token i rightly."""
    position, length = 0, len(hits[0])
    while position < length:
        accepted = 0
        while accepted < min(len(hits), length - position) and hits[accepted][position + accepted]:
            accepted += 1
        yield accepted
        position += accepted + 1


def _shuffled_forever(batches: list[TrainingBatch], chance: random.Random) -> Iterator[TrainingBatch]:
    while True:
        yield from chance.sample(batches, len(batches))
