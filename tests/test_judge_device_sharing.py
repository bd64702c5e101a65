"""Ranks that share a device. Each SharedDevice stands for a rank, since its locks are its own."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from fusewright.judge.timing.device_sharing import SharedDevice, bytes_to_judge
from fusewright.judge.worker.session import _make_room
from judging import task_file, task_source


def test_ranks_time_alone_and_keep_within_the_memory(tmp_path):
    busy, seen = {}, []

    def work(rank, state):
        busy[rank] = state
        time.sleep(0.01)
        seen.append(list(busy.values()))
        del busy[rank]

    def rank(number):
        shared, chance = SharedDevice(tmp_path), random.Random(number)
        for memory in (0.25, chance.choice([0.25, 0.5, math.inf]), 0.25):
            with shared.sharing(memory):
                work(number, min(memory, 1))
                with shared.alone():
                    work(number, "timing")
                work(number, min(memory, 1))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(rank, range(6)))
    assert [states for states in seen if "timing" in states] == [["timing"]] * 18
    assert max(sum(states) for states in seen if "timing" not in states) <= 1
    assert max(map(len, seen)) > 1


def test_memory_is_guessed_without_being_used():
    huge = task_source("(x[:, None] * x).sum()", "torch.rand(1 << 20)")
    assert bytes_to_judge(task_file(huge)) > 4 << 40
    assert bytes_to_judge(task_file(task_source("x + 1"))) < 5 << 30
    assert bytes_to_judge(task_file(task_source("x[x > 0.5]"))) == math.inf


@pytest.mark.parametrize(
    ("reserved", "allocated", "returned"), [(60, 10, True), (60, 50, False), (30, 10, False)]
)
def test_idle_memory_is_returned_when_it_outweighs_the_free(reserved, allocated, returned):
    empty_cache = mock.Mock()
    with mock.patch.multiple(
        torch.cuda,
        memory_reserved=lambda _: reserved,
        memory_allocated=lambda _: allocated,
        mem_get_info=lambda _: (80 - reserved, 80),
        empty_cache=empty_cache,
    ):
        _make_room(torch.device("cuda"))
    assert empty_cache.called == returned
