"""OpenVINO GenAI turns attention over a stored cache into paged attention, by its spelling."""

import importlib

import numpy as np
import pytest

import fusion_pass
from fusion_pass.formats.openvino.package import ov
from models.ov_decoder import MASKS, WORDS, decoder
from tests.formats.openvino.support import compiled, type_counts
from tests.support import assert_close

LENGTH = 12
IDS = np.random.default_rng(0).integers(0, WORDS, LENGTH) & np.where(np.arange(LENGTH), -1, -2)
FEED = {
    "input_ids": IDS[None],
    "attention_mask": np.ones((1, LENGTH), np.int64),
    "position_ids": np.arange(LENGTH)[None],
    "beam_idx": np.zeros(1, np.int32),
}


def stateful(model):
    return compiled(model)(FEED)[0][0]


def paged(model):
    """One prompt's logits after the pass, or None if that fails, as GenAI lets it."""
    passes, model = importlib.import_module("openvino._offline_transformations"), model.clone()
    try:
        passes.paged_attention_transformation(model)
        model.validate_nodes_and_infer_types()
    except RuntimeError:
        return None
    run = compiled(model)
    sizes = {"max_context_len": LENGTH, "past_lens": [0], "subsequence_begins": [0, LENGTH]}
    sizes |= {"block_indices_begins": [0, 1], "block_indices": [0]}
    feed = {name: np.array(x, np.int32) for name, x in sizes.items()}
    for port in (run.input("key_cache.0"), run.input("value_cache.0")):
        block = [size.get_length() for size in list(port.partial_shape)[1:]]
        feed[port.any_name] = ov.Tensor(port.element_type, [1, *block])
    return run(feed | {"input_ids": IDS, "position_ids": np.arange(LENGTH)})[0].reshape(LENGTH, -1)


@pytest.mark.parametrize("mask", ["boolean", "infinite", "finite", "window", "alibi"])
def test_a_stock_op_over_a_stored_cache_stays_as_it_is(mask):
    source = decoder(mask, stock=True)
    result = fusion_pass.fuse(source)
    assert "paged attention" in result.report.sites[0].reason
    assert type_counts(result.model) == type_counts(source)
    assert_close([paged(result.model)], [paged(source)])
    if mask != "window":  # which the pass drops from this spelling, in the source too
        assert_close([paged(result.model)], [stateful(source)])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.sampled(3)
def test_attention_that_we_fuse_is_not_paged_with_its_mask_dropped(tmp_path, mask):
    source = decoder(mask, stock=False)
    fusion_pass.fuse(source, verify=False).save(tmp_path / "fused.xml")
    fused = ov.Core().read_model(tmp_path / "fused.xml")
    assert type_counts(fused)["ScaledDotProductAttention"] == 1
    assert paged(source) is None and paged(fused) is None
    assert_close([stateful(fused)], [stateful(source)])
