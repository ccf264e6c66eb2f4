import pytest

from fusion_pass.kernels.library import instruction_sets
from tests.kernels.harness import CUDA_PATHS, has_cuda


@pytest.fixture(params=instruction_sets() + list(CUDA_PATHS) * has_cuda(), scope="session")
def isa(request):
    """Each build for this CPU, and each path of the CUDA kernel if there is a GPU."""
    return request.param
