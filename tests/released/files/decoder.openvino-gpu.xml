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
			<data shape="?,2,?,8" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="k">
					<dim>-1</dim>
					<dim>2</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="2" name="v" type="Parameter" version="opset1">
			<data shape="?,2,?,8" element_type="f32" />
			<output>
				<port id="0" precision="FP32" names="v">
					<dim>-1</dim>
					<dim>2</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="3" name="mask" type="Parameter" version="opset1">
			<data shape="?,?" element_type="boolean" />
			<output>
				<port id="0" precision="BOOL" names="mask">
					<dim>-1</dim>
					<dim>-1</dim>
				</port>
			</output>
		</layer>
		<layer id="4" name="fusion_pass/Constant_0" type="Const" version="opset1">
			<data element_type="i64" shape="2" offset="0" size="16" />
			<output>
				<port id="0" precision="I64">
					<dim>2</dim>
				</port>
			</output>
		</layer>
		<layer id="5" name="fusion_pass/Unsqueeze_1" type="Unsqueeze" version="opset1">
			<input>
				<port id="0" precision="BOOL">
					<dim>-1</dim>
					<dim>-1</dim>
				</port>
				<port id="1" precision="I64">
					<dim>2</dim>
				</port>
			</input>
			<output>
				<port id="2" precision="BOOL">
					<dim>-1</dim>
					<dim>1</dim>
					<dim>1</dim>
					<dim>-1</dim>
				</port>
			</output>
		</layer>
		<layer id="6" name="fusion_pass/SDPA_2" type="FusionPassSDPA" version="extension">
			<data op_version="1" inputs="query key value mask0" layouts="bhsd bhsd bhsd bhsd" scale="0.30000001192092896" softcap="0.0" terms="add,,0,1,0,-inf" nan_guard="1" softmax_precision="fp32" />
			<input>
				<port id="0" precision="FP32">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="1" precision="FP32">
					<dim>-1</dim>
					<dim>2</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="2" precision="FP32">
					<dim>-1</dim>
					<dim>2</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
				<port id="3" precision="BOOL">
					<dim>-1</dim>
					<dim>1</dim>
					<dim>1</dim>
					<dim>-1</dim>
				</port>
			</input>
			<output>
				<port id="4" precision="FP32" names="MatMul_100_out0">
					<dim>-1</dim>
					<dim>4</dim>
					<dim>-1</dim>
					<dim>8</dim>
				</port>
			</output>
		</layer>
		<layer id="7" name="MatMul_100_out0/sink_port_0" type="Result" version="opset1" output_names="MatMul_100_out0">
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
		<edge from-layer="0" from-port="0" to-layer="6" to-port="0" />
		<edge from-layer="1" from-port="0" to-layer="6" to-port="1" />
		<edge from-layer="2" from-port="0" to-layer="6" to-port="2" />
		<edge from-layer="3" from-port="0" to-layer="5" to-port="0" />
		<edge from-layer="4" from-port="0" to-layer="5" to-port="1" />
		<edge from-layer="5" from-port="2" to-layer="6" to-port="3" />
		<edge from-layer="6" from-port="4" to-layer="7" to-port="0" />
	</edges>
	<rt_info>
		<info name="OpenVINO Runtime" value="2026.5.1-23908-ab249a03430-releases/2026/5.1" />
		<fusion_pass>
			<target value="openvino-gpu" />
		</fusion_pass>
	</rt_info>
</net>
