"""The split of misses between link and CPU, as their rates change."""

from types import SimpleNamespace

import pytest

from tidegate.memory import cpu_share
from tidegate.memory.cpu_share import WORTHWHILE, CpuShare, Rates


def share_of(link, cpu, chosen=None):
    """Rates are in GB/s."""
    totals = [0, 0.0]
    library = SimpleNamespace(served=lambda: tuple(totals), totals=totals)
    return CpuShare(library, Rates(link * 1e9, cpu * 1e9, 0), chosen)


def after_work(share, link, cpu, seconds=1.0):
    share.library.totals[0] += cpu * 1e9 * seconds
    share.library.totals[1] += seconds
    before = share.value
    assert share.review(lambda: link and link * 1e9) == (share.value != before)
    return share.value


def test_a_poor_first_reading_of_either_rate_is_corrected():
    assert after_work(share_of(link=20, cpu=40), link=60, cpu=40) == pytest.approx(0.4)
    assert after_work(share_of(link=60, cpu=20), link=60, cpu=40) == pytest.approx(0.4)


def test_a_link_that_carried_nothing_keeps_its_last_rate():
    share = share_of(link=20, cpu=40)
    after_work(share, link=60, cpu=40)
    assert after_work(share, link=None, cpu=60) == pytest.approx(0.5)


def test_a_link_that_stalled_keeps_enough_work_to_be_timed_again():
    share = share_of(link=40, cpu=40)
    assert after_work(share, link=0.1, cpu=40) == 0.9
    assert after_work(share, link=40, cpu=40) == 0.5


def test_a_moment_of_work_changes_nothing_and_neither_does_any_against_the_users_choice():
    assert after_work(share_of(link=40, cpu=40), link=10, cpu=40, seconds=0.01) == 0.5
    assert after_work(share_of(link=40, cpu=40, chosen=0.3), link=10, cpu=40) == 0.3


def test_a_busy_cpu_is_left_alone_and_later_tried_again(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(cpu_share, "time", clock)
    share = share_of(link=40, cpu=40)
    assert after_work(share, link=40, cpu=5) == 0
    assert after_work(share, link=40, cpu=0, seconds=0) == 0
    clock.monotonic = lambda: 60
    assert after_work(share, link=40, cpu=0, seconds=0) == WORTHWHILE
