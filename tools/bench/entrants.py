"""Everything that the benchmark times on a row. Each peer enters in every form that may suit it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime

import fusion_pass
from models.net import MIN, Net
from tools.bench.rows import Data, plain_graph

Feed = dict[str, np.ndarray]
MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Entrant:
    name: str
    form: str
    runs: Sequence[Callable[[], object]]  # one for each set of K and V
    output: Callable[[], np.ndarray]  # of the first run, as [B, H, S, D]


def merged(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.transpose(0, 2, 1, 3)).reshape(x.shape[0], x.shape[2], -1)


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return options


class Field:
    """The entrants for one row."""

    def __init__(self, data: Data, threads: int) -> None:
        self._data, self._row, self._threads = data, data.row, threads

    def ours(self, mode: str) -> Entrant:
        result = fusion_pass.fuse(plain_graph(self._data), softmax_precision=mode, verify=False)
        assert result.report.fused == 1
        return self._ort(f"ours {mode}", "", result.model, self._feeds(self._key_mask()))

    def peers(self) -> Iterator[Entrant]:
        yield from self._unfused()
        yield from self._attention()
        yield from self._microsoft()
        if importlib.util.find_spec("openvino"):
            yield from self.openvino("f32")
        if importlib.util.find_spec("torch"):
            yield from self._torch()

    def _key_mask(self) -> Feed:
        return {"mask": self._data.padding} if self._row.padded else {}

    def _feeds(self, extra: Feed, heads: str = "grouped") -> list[Feed]:
        """`heads` is "grouped", "repeated" beforehand, or "folded" into a lone query's rows."""
        row, query = self._row, self._data.query
        if heads == "folded":
            query = query.reshape(row.batch, row.kv_heads, row.group, row.size)
        sets = [
            np.repeat(kv, row.group, axis=2) if heads == "repeated" else kv
            for kv in self._data.sets
        ]
        return [{"q": query, "k": k, "v": v, **extra} for k, v in sets]

    def _head_forms(self, *, grouped: bool) -> list[str]:
        if self._row.group == 1:
            return ["grouped"]
        return ["grouped"] * grouped + ["folded" if self._row.queries == 1 else "repeated"]

    def _logical(self, x: np.ndarray) -> np.ndarray:
        if x.ndim == 3:
            x = x.reshape(*x.shape[:2], -1, self._row.size).transpose(0, 2, 1, 3)
        return x.reshape(self._data.query.shape)

    def _ort(
        self,
        name: str,
        form: str,
        model: onnx.ModelProto,
        feeds: list[Feed],
        shared: Sequence[str] = (),
    ) -> Entrant:
        """`shared` names the inputs whose buffers also take the outputs after the first."""
        session = fusion_pass.ort_session(model, options=session_options(self._threads))
        output, wrap = np.empty_like(feeds[0]["q"]), onnxruntime.OrtValue.ortvalue_from_numpy

        def bound(feed: Feed) -> Callable[[], object]:
            binding, values = session.io_binding(), {name: wrap(x) for name, x in feed.items()}
            for key, value in values.items():
                binding.bind_ortvalue_input(key, value)
            targets = [wrap(output), *(values[key] for key in shared)]
            for result, target in zip(session.get_outputs(), targets, strict=True):
                binding.bind_ortvalue_output(result.name, target)
            return lambda keep=(feed, targets): session.run_with_iobinding(binding)

        return Entrant(name, form, list(map(bound, feeds)), lambda: self._logical(output))

    def _declare(self, feed: Feed, opset: int) -> Net:
        net = Net(opset, self._data.dtype)
        for name, x in feed.items():
            net.input(name, x.shape, x.dtype)
        return net

    def _static_graph(self, feed: Feed) -> onnx.ModelProto:
        net = self._declare(feed, 18)

        def scores(x: str) -> str:
            x = net.Mul(x, self._row.size**-0.5)
            return net.Add(x, "mask") if "mask" in feed else x

        return net.model(net.attention("q", "k", "v", scores))

    def _ready_mask(self) -> Feed:
        dense = self._data.dense_mask
        return self._key_mask() or ({} if dense is None else {"mask": dense})

    def _unfused(self) -> Iterator[Entrant]:
        yield self._ort(
            "ORT unfused", "plain", plain_graph(self._data), self._feeds(self._key_mask())
        )
        for heads in self._head_forms(grouped=False):
            feeds = self._feeds(self._ready_mask(), heads)
            yield self._ort("ORT unfused", f"static, {heads}", self._static_graph(feeds[0]), feeds)

    def _attention(self) -> Iterator[Entrant]:
        row, dense = self._row, self._data.dense_mask
        forms: list[tuple[str, Feed, int]] = [
            ("dense mask", {} if dense is None else {"mask": dense}, 0)
        ]
        if row.padded:
            forms.append(("lengths", {"lengths": self._data.lengths}, 0))
        if row.causal and not row.alibi:
            forms.append(("causal flag", {}, 1))
        for form, extra, causal in forms:
            for heads in self._head_forms(grouped=True):
                feeds = self._feeds(extra, heads)
                net = self._declare(feeds[0], 24)
                optional = [None, None, None, "lengths"] if "lengths" in extra else list(extra)
                model = net.model(net.Attention("q", "k", "v", *optional, is_causal=causal))
                yield self._ort("ORT Attention", f"{form}, {heads}", model, feeds)

    def _microsoft(self) -> Iterator[Entrant]:
        row, name = self._row, "ORT MHA or GQA"
        extra: Feed = {"lengths": self._data.lengths.astype(np.int32)} if row.padded else {}
        if row.alibi:
            extra["bias"] = self._data.dense_mask
        for heads in self._head_forms(grouped=False):
            for layout in ("merged", "split"):
                feeds = self._feeds(extra, heads)
                count = feeds[0]["q"].shape[1]
                for feed in feeds:
                    feed |= {
                        key: merged(feed[key]) for key in ("qkv" if layout == "merged" else "q")
                    }
                net = self._declare(feeds[0], 18)
                optional = [key if key in extra else None for key in ("lengths", "bias")]
                causal = int(row.causal and not row.alibi)
                result = net.MultiHeadAttention(
                    "q",
                    "k",
                    "v",
                    None,
                    *optional,
                    domain=MICROSOFT,
                    num_heads=count,
                    unidirectional=causal,
                    mask_filter_value=MIN,
                )
                yield self._ort(name, f"MHA, {layout}, {heads}", net.model(result), feeds)
        if row.group > 1:
            yield self._grouped_query(name)

    def _grouped_query(self, name: str) -> Entrant:
        """The cache is updated in place, as in ONNX Runtime's own generation loop."""
        row = self._row
        feeds = [
            {
                "q": merged(self._data.query),
                "k": merged(k[:, :, -row.queries :]),
                "v": merged(v[:, :, -row.queries :]),
                "past_k": k.copy(),
                "past_v": v.copy(),
                "last": np.full(row.batch, row.keys - 1, np.int32),
                "total": np.array(row.keys, np.int32),
            }
            for k, v in self._data.sets
        ]
        net = self._declare(feeds[0], 18)
        results = net.GroupQueryAttention(
            *feeds[0], outputs=3, domain=MICROSOFT, num_heads=row.heads, kv_num_heads=row.kv_heads
        )
        return self._ort(name, "GQA", net.model(*results), feeds, shared=("past_k", "past_v"))

    def openvino(self, precision: str) -> Iterator[Entrant]:
        from fusion_pass.formats.openvino.package import ov

        ops = ov.opset13

        core, row = ov.Core(), self._row
        config = {
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": self._threads,
            "ENABLE_CPU_PINNING": False,
        }
        name = "OpenVINO" if precision == "f32" else f"OpenVINO {precision}"

        def entrant(form: str, model: Any, feeds: list[Feed]) -> Entrant:
            compiled = core.compile_model(model, "CPU", config)
            requests = [compiled.create_infer_request() for _ in feeds]
            for request, feed in zip(requests, feeds, strict=True):
                for index, x in enumerate(feed.values()):
                    request.set_input_tensor(index, ov.Tensor(x, shared_memory=True))
            runs = [lambda r=r, keep=feeds: r.infer(share_outputs=True) for r in requests]
            return Entrant(
                name, form, runs, lambda: self._logical(requests[0].get_output_tensor().data)
            )

        for heads in self._head_forms(grouped=False):
            feeds = self._feeds(self._ready_mask(), heads)
            yield entrant(
                f"unfused, {heads}",
                core.read_model(self._static_graph(feeds[0]).SerializeToString()),
                feeds,
            )
            for causal in (False, True) if row.causal and not row.alibi else (False,):
                own = [
                    {key: x for key, x in feed.items() if key != "mask" or not causal}
                    for feed in feeds
                ]
                inputs = [ops.parameter(x.shape, x.dtype) for x in own[0].values()]
                model = ov.Model(ops.scaled_dot_product_attention(*inputs, causal=causal), inputs)
                yield entrant(f"SDPA, {heads}{', causal flag' * causal}", model, own)

    def _torch(self) -> Iterator[Entrant]:
        import torch

        torch.set_num_threads(self._threads)
        causal = self._row.causal and not self._row.alibi
        for heads in self._head_forms(grouped=True):

            def call(feed: Feed) -> Callable[[], Any]:
                tensors = [torch.from_numpy(x) for x in feed.values()]
                grouped = tensors[0].shape[1] != tensors[1].shape[1]
                attend = torch.nn.functional.scaled_dot_product_attention
                return lambda: attend(*tensors, is_causal=causal, enable_gqa=grouped)

            runs = list(map(call, self._feeds({} if causal else self._ready_mask(), heads)))
            yield Entrant(
                "PyTorch", heads, runs, lambda runs=runs: self._logical(runs[0]().numpy())
            )
