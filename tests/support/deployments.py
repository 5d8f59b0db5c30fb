"""Each way to spread a model over workers, as something that works as one engine. Each checks at its end that the
other workers took part."""

from contextlib import closing, contextmanager

from tests.distributed.attention_ffn.group import Group
from tests.distributed.prefill_decode.pair import Pair
from tests.distributed.tensor_parallel.ranks import assert_in_step, running
from tests.support.engines import start


@contextmanager
def alone(folder, platform, **spec):
    with closing(start(folder, platform, **spec)) as engine:
        yield engine


@contextmanager
def tensor_parallel(folder, platform, **spec):
    with running(folder, platform, **spec) as (engine, probes):
        yield engine
        assert_in_step(engine, probes)


@contextmanager
def prefill_decode(folder, platform, **spec):
    with Pair(folder, platform, role={"minTokens": 8, "onFailure": "Refuse", "checksums": True}, **spec) as pair:
        yield pair
        assert pair.counts["received"] >= 4


@contextmanager
def attention_ffn(folder, platform, **spec):
    with Group(folder, platform, **spec) as group:
        ffn = group.ffn()
        yield group.attention(ffn.address)
        assert ffn.status()["ffn"]["tokens"] > 0
