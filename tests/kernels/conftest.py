import pytest

from fusion_pass.runtime.library import instruction_sets


@pytest.fixture(params=instruction_sets(), scope="session")
def isa(request):
    return request.param
