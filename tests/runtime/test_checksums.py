import math
import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from rankguard.runtime.weights import checksums
from rankguard.runtime.weights.checksums import CHUNK_BYTES, Checksums, DamagedWeightsError, checksum_files


@pytest.mark.parametrize("size", [256, CHUNK_BYTES - 256, CHUNK_BYTES, 2 * CHUNK_BYTES + 256])
def test_any_flipped_bit_is_found_in_its_chunk(size):
    region, rng = torch.ones(checksums.with_room_for_checksums(size), dtype=torch.uint8), random.Random(size)
    Checksums(region).take(77)
    later = Checksums(region)
    later.verify_all(lambda _: None)
    assert (later.files_checksum, bool((region[:size] == 1).all())) == (77, True)
    for place in (0, size - 1, *rng.choices(range(size), k=10)):
        region[place] ^= (bit := 1 << rng.randrange(8))
        with pytest.raises(DamagedWeightsError, match=f"byte {place // CHUNK_BYTES * CHUNK_BYTES}$"):
            later.verify_all(lambda _: None)
        region[place] ^= bit


def test_the_files_checksum_depends_on_every_byte_and_its_place_but_not_on_the_number_of_ranks(tmp_path, monkeypatch):
    def checksum(content, shares=1):
        (tmp_path / "model.safetensors").write_bytes(content)
        return sum(checksum_files(tmp_path, share, shares) for share in range(shares))

    monkeypatch.setattr(checksums, "FILE_PART_BYTES", 8192)
    content = random.Random(0).randbytes(5 * 8192 + 4099)
    assert len({checksum(content, shares) for shares in (1, 2, 3, 9)}) == 1
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in (0, 9000, len(content) - 1)]
    swapped = [content[size : 2 * size] + content[:size] + content[2 * size :] for size in (4096, 8192)]
    assert len({checksum(each) for each in (content, *flipped, *swapped)}) == 6


@pytest.mark.parametrize("gigabytes", [0.001, 0.27, 7, 140])
def test_every_chunk_is_verified_within_a_minute_through_failovers_and_delays(monkeypatch, gigabytes):
    def sleep(seconds):
        clock.now += seconds + rng.choice([0] * 50 + [3])
        if clock.now > killed_at:
            raise TimeoutError

    def verify(first, count):
        for chunk in range(first, min(first + count, len(verified_at))):
            gaps.append(clock.now - verified_at[chunk])
            verified_at[chunk] = clock.now

    rng, clock, gaps = random.Random(0), SimpleNamespace(now=1e9), []
    monkeypatch.setattr(checksums, "time", SimpleNamespace(time=lambda: clock.now, sleep=sleep))
    verified_at = [clock.now] * math.ceil(gigabytes * 1e9 / CHUNK_BYTES)
    rank = SimpleNamespace(chunks=len(verified_at), verify=verify, verified_until=0)
    for _ in range(20):
        killed_at = clock.now + rng.uniform(4, 20)
        with suppress(TimeoutError):
            Checksums.verify_for_ever(rank, 24e6, rank.verified_until)
        clock.now = killed_at + 2
    assert max(*gaps, clock.now - min(verified_at)) < min(60, 9 + gigabytes * 1e9 / 24e6)
