import os

import pytest

from tests.trainer.simulated_gpu import needs_cuda

# Ranks are forks of a server. The usual `is_available`, in any library that it imports, would keep them from CUDA.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    """A test that passes on the CPU and fails on the card has found something about the card."""
    return request.param
