<?xml version="1.0"?>
<net name="onnx_Frontend_IR" version="11">
	<layers>
		<layer id="0" name="q" type="Parameter" version="opset1">
			<data shape="?,4,?,8" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="q">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="1" name="k" type="Parameter" version="opset1">
			<data shape="?,4,?,8" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="k">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="2" name="v" type="Parameter" version="opset1">
			<data shape="?,4,?,8" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="v">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="3" name="scale" type="Parameter" version="opset1">
			<data shape="" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="scale" />
			</output>
		</layer>
		<layer id="4" name="shift" type="Parameter" version="opset1">
			<data shape="" element_type="i64" />
			<output>
				<port id="0" precision="I64" names="shift" />
			</output>
		</layer>
		<layer id="5" name="bias" type="Parameter" version="opset1">
			<data shape="1,4,?,?" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="bias">
					<dim>1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>-1</dim>
				</port>
			</output>
		</layer>
		<layer id="6" name="weight_66" type="Const" version="opset1">
			<data element_type="f32" shape="1, 4, 1, 1" offset="0" size="16" />
			<output>
				<port id="0" precision="FP32" names="weight_66">
					<dim>1</dim>
					<dim>4</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="7" name="fusion_pass/Constant_0" type="Const" version="opset1">
			<data element_type="i64" shape="1" offset="16" size="8" />
			<output>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="8" name="fusion_pass/Reshape_1" type="Reshape" version="opset1">
			<data special_zero="true" />
			<input>
				<port id="0" precision="I64" />
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="9" name="fusion_pass/Constant_2" type="Const" version="opset1">
			<data element_type="i64" shape="1" offset="24" size="8" />
			<output>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="10" name="fusion_pass/Constant_3" type="Const" version="opset1">
			<data element_type="i64" shape="" offset="24" size="8" />
			<output>
				<port id="0" precision="I64" />
			</output>
		</layer>
		<layer id="11" name="fusion_pass/Gather_4" type="Gather" version="opset8">
			<data batch_dims="0" />
			<input>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
				<port id="2" precision="I64" />
			</input>
			<output>
				<port id="3" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="12" name="fusion_pass/Mul_5" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="13" name="fusion_pass/Shape_6" type="ShapeOf" version="opset3">
			<data output_type="i64" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</input>
			<output>
				<port id="1" precision="I64">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="14" name="fusion_pass/Constant_7" type="Const" version="opset1">
			<data element_type="i64" shape="1" offset="32" size="8" />
			<output>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="15" name="fusion_pass/Gather_8" type="Gather" version="opset8">
			<data batch_dims="0" />
			<input>
				<port id="0" precision="I64">
					<dim>4</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
				<port id="2" precision="I64" />
			</input>
			<output>
				<port id="3" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="16" name="fusion_pass/Add_12" type="Add" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="17" name="fusion_pass/Shape_9" type="ShapeOf" version="opset3">
			<data output_type="i64" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</input>
			<output>
				<port id="1" precision="I64">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="18" name="fusion_pass/Gather_10" type="Gather" version="opset8">
			<data batch_dims="0" />
			<input>
				<port id="0" precision="I64">
					<dim>4</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
				<port id="2" precision="I64" />
			</input>
			<output>
				<port id="3" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="19" name="fusion_pass/Mul_11" type="Multiply" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="20" name="fusion_pass/Add_13" type="Add" version="opset1">
			<data auto_broadcast="numpy" />
			<input>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="I64">
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="21" name="fusion_pass/Gather_14" type="Gather" version="opset8">
			<data batch_dims="0" />
			<input>
				<port id="0" precision="I64">
					<dim>1</dim>
				</port>
				<port id="1" precision="I64" />
				<port id="2" precision="I64" />
			</input>
			<output>
				<port id="3" precision="I64" />
			</output>
		</layer>
		<layer id="22" name="fusion_pass/SDPA_15" type="FusionPassSDPA" version="extension">
			<data op_version="1" inputs="query key value sinks bias0 offset1" layouts="bhsd bhsd bhsd bhsd" scale="1.0" softcap="0.0" terms="add,,,0,0,0.0 replace,,0,0,0,-50.0" nan_guard="0" softmax_precision="fp32" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="3" precision="FP32">
					<dim>1</dim>
					<dim>4</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
				<port id="4" precision="FP32">
					<dim>1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>-1</dim>
				</port>
				<port id="5" precision="I64" />
			</input>
			<output>
				<port id="6" precision="FP32" names="MatMul_74_out0">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="23" name="fusion_pass/Constant_16" type="Const" version="opset1">
			<data element_type="i64" shape="4" offset="40" size="32" />
			<output>
				<port id="0" precision="I64">
					<dim>4</dim>
				</port>
			</output>
		</layer>
		<layer id="24" name="fusion_pass/Unsqueeze_17" type="Unsqueeze" version="opset1">
			<input>
				<port id="0" precision="FP32" />
				<port id="1" precision="I64">
					<dim>4</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>1</dim>
					<dim>1</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="25" name="weight_31" type="Const" version="opset1">
			<data element_type="f32" shape="4, 1, 1" offset="72" size="16" />
			<output>
				<port id="0" precision="FP32" names="weight_31">
					<dim>4</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="26" name="fusion_pass/Unsqueeze_18" type="Unsqueeze" version="opset1">
			<input>
				<port id="0" precision="FP32">
					<dim>4</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
				<port id="1" precision="I64">
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="FP32">
					<dim>1</dim>
					<dim>4</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
			</output>
		</layer>
		<layer id="27" name="fusion_pass/SDPA_19" type="FusionPassSDPA" version="extension">
			<data op_version="1" inputs="query key value scales slopes0" layouts="bhsd bhsd bhsd bhsd" scale="5.0" softcap="5.0" terms="add,,,1,1,0.0 replace,3,0,1,0,-3.4028234663852886e+38 floor,,,0,0,-9.999999848243207e+30" nan_guard="0" softmax_precision="fp32" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="3" precision="FP32">
					<dim>1</dim>
					<dim>1</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
				<port id="4" precision="FP32">
					<dim>1</dim>
					<dim>4</dim>
					<dim>1</dim>
					<dim>1</dim>
				</port>
			</input>
			<output>
				<port id="5" precision="FP32" names="MatMul_44_out0">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="28" name="MatMul_44_out0/sink_port_0" type="Result" version="opset1" output_names="MatMul_44_out0">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</input>
		</layer>
		<layer id="29" name="MatMul_74_out0/sink_port_0" type="Result" version="opset1" output_names="MatMul_74_out0">
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</input>
		</layer>
	</layers>
	<edges>
		<edge from-layer="0" from-port="0" to-layer="27" to-port="0" />
		<edge from-layer="0" from-port="0" to-layer="17" to-port="0" />
		<edge from-layer="0" from-port="0" to-layer="22" to-port="0" />
		<edge from-layer="1" from-port="0" to-layer="27" to-port="1" />
		<edge from-layer="1" from-port="0" to-layer="13" to-port="0" />
		<edge from-layer="1" from-port="0" to-layer="22" to-port="2" />
		<edge from-layer="2" from-port="0" to-layer="27" to-port="2" />
		<edge from-layer="2" from-port="0" to-layer="22" to-port="1" />
		<edge from-layer="3" from-port="0" to-layer="24" to-port="0" />
		<edge from-layer="4" from-port="0" to-layer="8" to-port="0" />
		<edge from-layer="5" from-port="0" to-layer="22" to-port="4" />
		<edge from-layer="6" from-port="0" to-layer="22" to-port="3" />
		<edge from-layer="7" from-port="0" to-layer="19" to-port="1" />
		<edge from-layer="7" from-port="0" to-layer="12" to-port="1" />
		<edge from-layer="7" from-port="0" to-layer="8" to-port="1" />
		<edge from-layer="8" from-port="2" to-layer="11" to-port="0" />
		<edge from-layer="9" from-port="0" to-layer="26" to-port="1" />
		<edge from-layer="9" from-port="0" to-layer="11" to-port="1" />
		<edge from-layer="10" from-port="0" to-layer="18" to-port="2" />
		<edge from-layer="10" from-port="0" to-layer="21" to-port="1" />
		<edge from-layer="10" from-port="0" to-layer="21" to-port="2" />
		<edge from-layer="10" from-port="0" to-layer="15" to-port="2" />
		<edge from-layer="10" from-port="0" to-layer="11" to-port="2" />
		<edge from-layer="11" from-port="3" to-layer="12" to-port="0" />
		<edge from-layer="12" from-port="2" to-layer="16" to-port="0" />
		<edge from-layer="13" from-port="1" to-layer="15" to-port="0" />
		<edge from-layer="14" from-port="0" to-layer="18" to-port="1" />
		<edge from-layer="14" from-port="0" to-layer="15" to-port="1" />
		<edge from-layer="15" from-port="3" to-layer="16" to-port="1" />
		<edge from-layer="16" from-port="2" to-layer="20" to-port="0" />
		<edge from-layer="17" from-port="1" to-layer="18" to-port="0" />
		<edge from-layer="18" from-port="3" to-layer="19" to-port="0" />
		<edge from-layer="19" from-port="2" to-layer="20" to-port="1" />
		<edge from-layer="20" from-port="2" to-layer="21" to-port="0" />
		<edge from-layer="21" from-port="3" to-layer="22" to-port="5" />
		<edge from-layer="22" from-port="6" to-layer="29" to-port="0" />
		<edge from-layer="23" from-port="0" to-layer="24" to-port="1" />
		<edge from-layer="24" from-port="2" to-layer="27" to-port="3" />
		<edge from-layer="25" from-port="0" to-layer="26" to-port="0" />
		<edge from-layer="26" from-port="2" to-layer="27" to-port="4" />
		<edge from-layer="27" from-port="5" to-layer="28" to-port="0" />
	</edges>
	<rt_info>
		<info name="OpenVINO Runtime" value="2026.5.1-23908-ab249a03430-releases/2026/5.1" />
		<fusion_pass>
			<target value="openvino-gpu" />
		</fusion_pass>
	</rt_info>
</net>
