// Runs a fusion-pass bundle in OpenVINO. `compile` is all that your own program needs.
#include <openvino/openvino.hpp>

#include "tensor_files.h"

// `extension` is the library that is built from extension.cpp or cpu_op.cpp.
ov::CompiledModel compile(ov::Core& core, const fs::path& bundle, const fs::path& extension,
                          const std::string& device) {
  const std::string model = bundle / "model.xml", kernels = bundle / "kernels.xml";
  if (fs::exists(bundle / "cpu_op.cpp")) {
    if (!device.empty() && device != "CPU")
      throw std::runtime_error("this bundle holds our CPU kernel, so the device must be CPU");
    core.add_extension(extension.string());
  }
  if (!fs::exists(kernels)) return core.compile_model(model, device.empty() ? "CPU" : device);
  if (!device.empty() && device.rfind("GPU", 0))
    throw std::runtime_error("this bundle holds an OpenCL kernel, so the device must be a GPU");
  core.add_extension(extension.string());
  // Never set a cache folder: after a hit there, the plugin crashes on a custom kernel.
  return core.compile_model(core.read_model(model), device.empty() ? "GPU" : device,
                            {{"CONFIG_FILE", kernels}});
}

const std::pair<std::string, ov::element::Type> kTypes[] = {
    {"f2", ov::element::f16},    {"f4", ov::element::f32}, {"f8", ov::element::f64},
    {"V2", ov::element::bf16},   {"i1", ov::element::i8},  {"u1", ov::element::u8},
    {"i4", ov::element::i32},    {"i8", ov::element::i64}, {"i2", ov::element::i16},
    {"u2", ov::element::u16},    {"u4", ov::element::u32}, {"u8", ov::element::u64},
    {"b1", ov::element::boolean}};

bool run(const Job& job) {
  ov::Core core;
  const fs::path extension =
      fs::canonical("/proc/self/exe").replace_filename("libfusion_pass_op.so");
  ov::CompiledModel model = compile(core, job.bundle, extension, job.device);
  ov::InferRequest request = model.create_infer_request();
  for (std::size_t i = 0; i < model.inputs().size(); ++i) {
    const Array x = job.input(i);
    const auto type = find_type(kTypes, [&](auto& row) { return row.first == x.type; }).second;
    ov::Tensor tensor(type, ov::Shape(x.shape.begin(), x.shape.end()));
    std::copy(x.bytes.begin(), x.bytes.end(), static_cast<char*>(tensor.data()));
    request.set_input_tensor(i, tensor);
  }
  request.infer();

  bool agrees = true;
  for (std::size_t i = 0; i < model.outputs().size(); ++i) {
    const ov::Tensor output = request.get_output_tensor(i);
    const auto fits = [&](auto& row) { return row.second == output.get_element_type(); };
    const auto* data = static_cast<const char*>(output.data());
    const ov::Shape shape = output.get_shape();
    agrees &= job.deliver(i, {find_type(kTypes, fits).first,
                              {shape.begin(), shape.end()},
                              {data, data + output.get_byte_size()}});
  }
  return agrees;
}

int main(int count, char** words) { return run_job(count, words, run); }
