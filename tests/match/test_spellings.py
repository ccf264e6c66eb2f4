import itertools

import pytest

import fusion_pass
from models.spellings import spell
from tests.support import assert_close, finite_results, op_counts, session


@pytest.mark.parametrize("seed", range(600))
@pytest.mark.sampled(150)
def test_outputs_never_change_and_true_attention_is_fused(seed):
    case = spell(seed)
    result = fusion_pass.fuse(case.model, verify=seed % 4 == 0)
    if case.is_attention:
        assert [site.reason for site in result.report.sites] == [None]
    if result.report.fused:
        assert op_counts(result.model)["Softmax"] == 0
    sessions = [session(result.model, library=library) for library in (True, False)]
    for (feed, want), own in itertools.product(finite_results(case.model, case.feeds), sessions):
        # Adding -10000 leaves a score only three decimals, whose last may round either way.
        assert_close(own.run(None, feed), want, tolerance=2e-3)
