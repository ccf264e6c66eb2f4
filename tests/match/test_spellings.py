import pytest

import fusion_pass
from models.spellings import spell
from tests.support import assert_close, op_counts, run


@pytest.mark.parametrize("seed", range(600))
def test_outputs_never_change_and_true_attention_is_fused(seed):
    case = spell(seed)
    result = fusion_pass.fuse(case.model, verify=seed % 4 == 0)
    if case.is_attention:
        assert [site.reason for site in result.report.sites] == [None]
    if result.report.fused:
        assert op_counts(result.model)["Softmax"] == 0
    for feed in case.feeds:
        want = run(case.model, feed)
        # Adding -10000 leaves a score only three decimals, whose last may round either way.
        assert_close(run(result.model, feed), want, tolerance=2e-3)
        assert_close(run(result.model, feed, library=False), want, tolerance=2e-3)
