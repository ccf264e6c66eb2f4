// Runs a fusion-pass bundle in ONNX Runtime. `open_session` is all that your own program needs.
#include <onnxruntime_cxx_api.h>

#include "tensor_files.h"

Ort::Session open_session(Ort::Env& env, const fs::path& bundle, const std::string& device) {
  Ort::SessionOptions options;
  if (const fs::path library = bundle / "libfusion_pass.so"; fs::exists(library))
    options.RegisterCustomOpsLibrary(library.c_str());
  if (device == "CUDA") {
    options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions{});
  } else if (!device.empty() && device != "CPU") {
    throw std::runtime_error("the device must be CPU or CUDA");
  }
  return {env, (bundle / "model.onnx").c_str(), options};
}

const std::pair<std::string, ONNXTensorElementDataType> kTypes[] = {
    {"f2", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16}, {"f4", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
    {"f8", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},  {"V2", ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16},
    {"i1", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8},    {"u1", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
    {"i4", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},   {"i8", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},
    {"i2", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16},   {"u2", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16},
    {"u4", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32},  {"u8", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64},
    {"b1", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};

bool run(const Job& job) {
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  Ort::Session session = open_session(env, job.bundle, job.device);
  Ort::AllocatorWithDefaultOptions allocator;
  Ort::IoBinding binding(session);
  std::vector<Ort::Value> inputs;
  for (std::size_t i = 0; i < session.GetInputCount(); ++i) {
    const Array x = job.input(i);
    const auto type = find_type(kTypes, [&](auto& row) { return row.first == x.type; }).second;
    inputs.push_back(Ort::Value::CreateTensor(allocator, x.shape.data(), x.shape.size(), type));
    std::copy(x.bytes.begin(), x.bytes.end(), inputs.back().GetTensorMutableData<char>());
    binding.BindInput(session.GetInputNameAllocated(i, allocator).get(), inputs.back());
  }
  const auto on_host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  for (std::size_t i = 0; i < session.GetOutputCount(); ++i)
    binding.BindOutput(session.GetOutputNameAllocated(i, allocator).get(), on_host);
  binding.SynchronizeInputs();
  session.Run(Ort::RunOptions{}, binding);

  bool agrees = true;
  std::size_t index = 0;
  for (const Ort::Value& output : binding.GetOutputValues()) {
    const auto info = output.GetTensorTypeAndShapeInfo();
    const auto fits = [&](auto& row) { return row.second == info.GetElementType(); };
    Array y{find_type(kTypes, fits).first, info.GetShape(), {}};
    y.bytes.assign(output.GetTensorData<char>(), output.GetTensorData<char>() + y.byte_count());
    agrees &= job.deliver(index++, y);
  }
  return agrees;
}

int main(int count, char** words) { return run_job(count, words, run); }
