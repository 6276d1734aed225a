from types import SimpleNamespace

from raywatch.checkpoint.snapshot import Own, Shard
from raywatch.messages.snapshots import Staged
from raywatch.worker.outbox import Outbox


def test_a_skipped_share_is_not_sent_ahead_of_the_same_boundarys_real_one():
    sent, discarded = [], []
    stager = SimpleNamespace(require_finite=lambda staged: None, discard=discarded.append)
    outbox = Outbox(SimpleNamespace(send=sent.append), stager, print)

    def share(step, *held):
        return Staged((step, 0, True, False), Own(b"", {}, None), held, None, (8,), 0.0)

    shares = [share(4), share(5), share(5, Shard("part", 8))]
    for each in shares:
        outbox.put(each)
    outbox.release()
    assert (sent, discarded) == ([shares[0], shares[2]], [shares[1]])
