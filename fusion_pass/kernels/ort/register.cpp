// Registers fusion_pass::SDPA with ONNX Runtime, once for each provider and element type.
#include <array>

#include "binding/bind.h"
#include "export.h"
#include "ort/providers.h"
#include "ort/reader.h"

namespace fusion_pass::ort {
namespace {

using namespace binding;

constexpr std::size_t kMostInputs = 96;

Texts texts_of(const Reader& reader) {
  if (!reader.has_text("inputs")) return from_version_1(reader);
  return {reader.text("inputs"),   reader.text("outputs"), reader.text("layouts"),
          reader.text("settings"), reader.text("terms"),   reader.text("softmax_precision")};
}

template <typename Provider>
struct Kernel {
  const Api& api;
  Attributes attributes;
  Provider provider{attributes.constants.problem.precision};
};

// No exception may cross the C ABI.
template <typename Body>
Status* guarded(const Api& api, Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string("fusion_pass::SDPA: ") + error.what();
    return api[CreateStatus](kInvalidArgument, message.c_str());
  }
}

template <typename Provider>
Status* create(const CustomOp*, const Api* api, const KernelInfo* info, void** kernel) {
  return guarded(
      *api, [&] { *kernel = new Kernel<Provider>{*api, read_attributes(texts_of({*api, info}))}; });
}

template <typename Provider>
Status* compute(void* opaque, Context* context) {
  const auto& kernel = *static_cast<const Kernel<Provider>*>(opaque);
  const Api& api = kernel.api;
  return guarded(api, [&] {
    Tensors tensors(api, context);
    kernel.provider.run(api, context, binding::bind(tensors, kernel.attributes));
  });
}

template <typename Provider, ElementType Element>
CustomOp describe() {
  CustomOp op{};
  op.version = kApiVersion;
  op.name = [](const CustomOp*) { return "SDPA"; };
  op.provider = [](const CustomOp*) { return Provider::kName; };
  // Both versions of the op share this one signature. `bind` checks the types, by the inputs'
  // names.
  op.input_count = [](const CustomOp*) { return kMostInputs; };
  op.input_type = op.output_type = [](const CustomOp*, std::size_t index) {
    return index ? kAnyType : Element;
  };
  op.input_presence = [](const CustomOp*, std::size_t i) { return i ? kOptional : kRequired; };
  op.input_memory = [](const CustomOp*, std::size_t) { return 0; };
  op.output_count = [](const CustomOp*) { return std::size_t{2}; };
  op.output_presence = [](const CustomOp*, std::size_t i) { return i ? kVariadic : kRequired; };
  op.least_variadic_outputs = op.variadic_outputs_are_alike = [](const CustomOp*) { return 0; };
  op.create = create<Provider>;
  op.compute = compute<Provider>;
  op.destroy = [](void* kernel) { delete static_cast<Kernel<Provider>*>(kernel); };
  op.start_version = [](const CustomOp*) { return 1; };
  op.end_version = [](const CustomOp*) { return 2; };
  return op;
}

// Sessions keep pointers into the domain, so there is one, and it lasts as long as the process.
Domain* create_domain(const Api& api) {
  static const std::array ops = {describe<Cpu, kFloat>(),  describe<Cpu, kHalf>(),
                                 describe<Cpu, kBfloat>(), describe<Cuda, kFloat>(),
                                 describe<Cuda, kHalf>(),  describe<Cuda, kBfloat>()};
  Domain* domain = nullptr;
  api.check(CreateCustomOpDomain, "fusion_pass", &domain);
  for (const CustomOp& op : ops) api.check(CustomOpDomain_Add, domain, &op);
  return domain;
}

}  // namespace

FUSION_PASS_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  const Api* api = base->get_api(kApiVersion);
  if (!api)
    return (*base->get_api(1))[CreateStatus](kInvalidArgument,
                                             "fusion-pass needs ONNX Runtime 1.23 or newer");
  return guarded(*api, [&] {
    // A session refuses options that hold a domain twice, as when a user and a host both register.
    const char* const mark = "fusion_pass.registered";
    int is_registered = 0;
    api->check(HasSessionConfigEntry, options, mark, &is_registered);
    if (is_registered) return;
    static Domain* const domain = create_domain(*api);
    api->check(AddCustomOpDomain, options, domain);
    api->check(AddSessionConfigEntry, options, mark, "1");
  });
}

}  // namespace fusion_pass::ort
