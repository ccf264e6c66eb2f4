"""Real exports, from both of PyTorch's exporters."""

import pytest

import fusion_pass
from fusion_pass.verify.samples import Trial
from models import exported
from tests.support import accepted_feed, assert_same_outputs, is_linear, op_counts

# These compute a bias for every pair of positions, which is part of the network and must stay.
RELATIVE_BIAS = ("beit", "deberta", "mpnet", "swinv2", "t5", "xlnet")
LENGTH = 19


def test_the_exports_were_found():
    assert len(exported.names()) >= 35


@pytest.mark.parametrize("name", exported.names())
@pytest.mark.sampled(16)
def test_every_site_is_fused_and_checked_and_the_outputs_agree(name):
    model = exported.load(name)
    result = fusion_pass.fuse(model)
    routers = 2 * name.startswith("gpt_oss")
    counts = op_counts(result.model)
    assert (counts["Softmax"], counts["Attention"]) == (routers, 0)
    assert sum(site.checked_on is not None for site in result.report.sites) == counts["SDPA"] >= 2
    assert result.report.verification.error is not None

    feeds = [accepted_feed(model, Trial(3, LENGTH, side)) for side in ("left", "right")]
    assert_same_outputs(model, result.model, *feeds, tolerance=2e-2 if "fp16" in name else 1e-4)
    if not name.startswith(RELATIVE_BIAS):
        assert "dense" not in " ".join(site.description or "" for site in result.report.sites)
        assert is_linear(result.model, feeds[0], LENGTH)
