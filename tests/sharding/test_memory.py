"""A rank of a sharded job takes less memory than a whole copy of the training state would."""

import platform
from functools import partial

import pytest

from tests.benchmarks.sharding import peak_growth
from tests.distributed.forks import on_ranks


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It reads Linux's /proc, and is about glibc's heap")
def test_freed_gathers_do_not_pile_up_on_the_cpu(tmp_path):
    layers, width = 32, 1024
    weights = layers * (width + 1) * width * 4
    whole_state = 4 * weights  # With the gradients and AdamW's two moments.
    peaks = on_ranks(partial(peak_growth, True, layers, width, tmp_path, False))
    assert weights < max(peaks) < whole_state
