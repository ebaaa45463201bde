"""The benchmarks of paged attention, at toy sizes and without their peers."""

import pytest
import torch

from opweave.bench import paged
from opweave.bench.lora import Bench
from opweave.bench.paged_workload import Sequences
from opweave.testing import MismatchError


@pytest.fixture
def bench(cpu):
    made = Bench(torch.device(cpu))
    made.bandwidth = 1e3
    return made


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "peer"), [(paged.decode, "FA3"), (paged.prefill, "FA3"), (paged.latent, "FlashMLA")])
def test_a_suite_says_which_peer_it_lacks(bench, suite, peer):
    report = suite(bench)
    assert f"- {peer} was not found." in report.notes
    assert report.rows[0]["opweave"] > 0 and "Speed-up" not in report.rows[0]


def test_a_wrong_contender_is_not_timed(bench):
    with pytest.raises(MismatchError, match="peer is off by"):
        paged._row(bench, Sequences.equal(2, 40), [("peer", lambda layer: lambda: layer.expected().flip(0))])


def test_skewed_lengths_keep_their_mean():
    lengths = sorted(Sequences.skewed(3, 110).lengths)
    assert lengths == [60, 90, 180]
    assert Sequences("Mixed", (1, 3), (10, 4)).scores == 10 + 2 + 3 + 4
