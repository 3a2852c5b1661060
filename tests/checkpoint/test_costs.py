"""What keeps snapshots from costing training its network, its memory or its weights."""

import os

import pytest

from phalanx_train.checkpoint.vault import Vault, memory_room
from phalanx_train.net import streams
from phalanx_train.protocol.records import Checkpoint
from phalanx_train.protocol.sealing import Retention
from phalanx_train.shards.buffer import Buffer


async def test_replication_is_spread_over_a_quarter_of_the_time_between_snapshots(monkeypatch):
    now = [100.0]

    class Clock:
        async def until(self, hurry, seconds):
            now[0] += 0 if hurry() else seconds

    async def seconds_to_send(after, size=1000 << 20):
        now[0] += after
        began = now[0]
        paced.begin(size)
        for _ in range(10):
            await paced.sent(size // 10)
        return now[0] - began

    monkeypatch.setattr(streams, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    paced = streams.Pacer(Clock(), lambda: now[0] > 5000)
    assert [await seconds_to_send(after) for after in (0, 8, 600)] == pytest.approx([0, 2, streams.MAX_PACED_SECONDS])
    assert paced.pace == paced.sent
    assert await seconds_to_send(8, streams.BURST_BYTES) == 0 and paced.pace is None
    assert await seconds_to_send(6000) == 0


def test_a_control_groups_limit_bounds_the_room(tmp_path, monkeypatch):
    monkeypatch.setattr("phalanx_train.checkpoint.vault._CGROUPS", tmp_path)
    assert memory_room(0) > 700
    (tmp_path / "memory").mkdir()
    for folder, limit in ((tmp_path, "memory.max"), (tmp_path / "memory", "memory.limit_in_bytes")):
        (folder / limit).write_text("1000\n")
        (folder / "memory.stat").write_text("anon 300\ntotal_rss 300\nfile 500\n")
    assert memory_room(0) == 700


def test_a_buffer_that_the_cold_tier_reads_is_not_written_again():
    vault, slots = Vault(), []
    for step in range(1, 6):
        slots.append(vault.reserve(1, 0, Checkpoint(1, step), 64))
        vault.fill(1, slots[-1], "sum")
        vault.settle(Retention(Checkpoint(1, step), Checkpoint(1, step)))
        slots[0].pinned = True
    assert slots[3].buffer is not slots[0].buffer and slots[4].buffer is slots[1].buffer


async def test_a_spare_restores_into_the_memory_that_it_has_touched():
    vault = Vault()
    vault.prefaulted = [small := Buffer(4096, touched=True), large := Buffer(1 << 20, touched=True)]
    assert vault.resident == 4096 + (1 << 20)
    first, second = (vault.reserve(1, rank, Checkpoint(1, 1), 9000).buffer for rank in (0, 1))
    await first.trim()
    assert first is large and len(first.view) == os.fstat(first.fd).st_size == 9000 and second is not small
