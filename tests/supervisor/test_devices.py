from rankguard.supervisor.cluster import Slot
from rankguard.supervisor.devices import DevicePool

A, B, SPARE = SLOTS = [Slot(index, "host", index) for index in range(3)]


def test_a_device_is_at_fault_when_its_errors_come_in_a_row_or_often():
    pool = DevicePool(SLOTS, 2)
    assert [pool.note_fault(A, 0, unprovoked=each) for each in (False, False, True, True)] == [
        False,
        False,
        False,
        True,
    ]

    def with_commits_between(slot, gap):
        return [pool.note_commit() or pool.note_fault(slot, index * gap, unprovoked=True) for index in range(5)]

    assert with_commits_between(B, 10) == [False] * 4 + [True]
    assert with_commits_between(SPARE, 200) == [False] * 5


def test_faults_that_were_a_requests_never_add_up():
    pool = DevicePool(SLOTS, 2)
    for now in range(20):
        assert not pool.note_fault(A, now, unprovoked=False)
        pool.pardon(A)


def test_errors_among_faults_of_other_kinds_never_add_up():
    pool = DevicePool(SLOTS, 2)
    for now in range(20):
        assert not pool.note_fault(A, now, unprovoked=False)
        pool.note_other_fault()


def test_a_flapping_device_stays_away_longer_each_time():
    pool, now, absences = DevicePool(SLOTS, 2), 0, []
    for _ in range(6):
        pool.set_aside(A, "gone", now, 0)
        absences.append(next(wait for wait in range(1000) if pool.due(now + wait)))
        now += absences[-1]
        pool.note_probe(A, now, sound=True)
    assert absences == [2, 8, 32, 128, 512, 600]
    pool.set_aside(A, "gone", now + 3600, 0)
    assert pool.due(now + 3602) == [A]


def test_failed_probes_back_off():
    pool, now, gaps = DevicePool(SLOTS, 2), 2, []
    pool.set_aside(A, "gone", 0, 0)
    for _ in range(10):
        pool.note_probe(A, now, sound=False)
        gaps.append(pool.aside[A].probe_at - now)
    assert gaps == sorted(gaps)
    assert (gaps[0], gaps[-1]) == (1, 15)
