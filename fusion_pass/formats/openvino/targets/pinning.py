"""Makes a stock attention op that the plugins will not lower to 16 bits.

Python cannot set the attribute for that, but OpenVINO reads it from IR. So the op is read from a
small model, and then given its real inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from fusion_pass.formats.openvino.package import OvNode, Port, ov

ATTRIBUTE = "DisablePrecisionConversion"


def pinned_op(inputs: Sequence[Port], *, causal: bool) -> OvNode:
    model = _core().read_model(_template(len(inputs), causal).encode(), b"")
    node = model.get_results()[0].input_value(0).get_node()
    node.set_arguments(list(inputs))
    node.validate_and_infer_types()
    return node


@cache
def _core() -> Any:
    return ov.Core()


def _template(count: int, causal: bool) -> str:
    parameters = "".join(
        f'<layer id="{n}" name="x{n}" type="Parameter" version="opset1">'
        '<data shape="..." element_type="f32"/>'
        '<output><port id="0" precision="FP32"/></output></layer>'
        for n in range(count)
    )
    ports = "".join(f'<port id="{n}"/>' for n in range(count))
    edges = "".join(
        f'<edge from-layer="{n}" from-port="0" to-layer="8" to-port="{n}"/>' for n in range(count)
    )
    return f"""<net version="11"><layers>{parameters}
        <layer id="8" name="op" type="ScaledDotProductAttention" version="opset13">
          <data causal="{str(causal).lower()}"/>
          <rt_info><attribute name="{ATTRIBUTE}" version="0" value="dynamic:f16"/></rt_info>
          <input>{ports}</input><output><port id="8" precision="FP32"/></output>
        </layer>
        <layer id="9" name="y" type="Result" version="opset1"><input><port id="0"/></input></layer>
        </layers><edges>{edges}<edge from-layer="8" from-port="8" to-layer="9" to-port="0"/></edges>
        </net>"""
