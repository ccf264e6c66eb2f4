#include "cuda/run.h"

#include <algorithm>
#include <stdexcept>

#include "cuda/features.h"
#include "cuda/gpu.h"
#include "environment.h"

namespace fusion_pass::cuda {
namespace {

constexpr int kGraphsTakeEarlyLaunches = 12030;  // the first such driver

struct Shapes {
  Index query[4], key[4], value[4];

  Shapes(const Problem& p, Index tokens)
      : query{p.batch, p.kv_heads * p.group, tokens ? tokens : p.queries, p.head_size},
        key{p.batch, p.kv_heads, tokens ? tokens : p.keys, p.head_size},
        value{p.batch, p.kv_heads, key[2], p.value_size} {}
};

// From the first to the last, with any gaps, as in a cache that is not full.
Index stored_elements(const View& view, const Index (&shape)[4]) {
  const Index last = view.batch_stride * (shape[0] - 1) + view.head_stride * (shape[1] - 1) +
                     view.row_stride * (shape[2] - 1);
  return last / bytes_of(view.type) + shape[3];
}

// Hands out parts of one allocation. With no base it only adds up their sizes.
struct Scratch {
  char* base = nullptr;
  Index bytes = 0;

  template <typename T>
  T* take(Index count) {
    const Index start = bytes;
    bytes += (count * sizeof(T) + 255) / 256 * 256;
    return base ? reinterpret_cast<T*>(base + start) : nullptr;
  }
};

class Queue {
 public:
  Queue(const Job& job, const Features& features, const Plan& plan)
      : p_(job.problem),
        step_(job.step),
        features_(features),
        plan_(plan),
        shapes_(p_, job.tokens) {
    arguments_.problem = p_;
    arguments_.grid = plan.grid;
    arguments_.any_score = any_score(p_, features);
    arguments_.tokens = static_cast<int>(job.tokens);
  }

  // It then needs no more scratch memory than before.
  void split_as(const Plan& smaller) {
    plan_.grid.splits = smaller.grid.splits, plan_.grid.items = smaller.grid.items;
    plan_.blocks = smaller.blocks;
    arguments_.grid = plan_.grid;
  }

  void lay_out(Scratch& scratch) {
    const Grid& grid = plan_.grid;
    if (converts()) lay_out_copies(scratch);
    if (features_.quantised) lay_out_integers(scratch);
    arguments_.measures_keys = plan_.is_short_band && hidden_stages(features_, plan_.tiling.rows);
    if (!arguments_.measures_keys && needs_survey()) lay_out_survey(scratch);
    if (plan_.tiling.path == kHopper && p_.term_count && !plan_.is_short_band &&
        grid.key_tiles > 1 && grid.items > plan_.blocks)
      arguments_.claimed = scratch.take<int>(1);
    if (grid.splits > 1) {
      arguments_.partials = scratch.take<float>(rows() * grid.splits * p_.value_size);
      arguments_.statistics = scratch.take<float>(rows() * grid.splits * 2);
    }
  }

  void queue(const Kernels& kernels, const Gpu& gpu, Stream stream) const {
    const bool overlaps = gpu.limits.capability >= 90 && gpu.driver >= kGraphsTakeEarlyLaunches;
    const bool clears = arguments_.claimed && !survey_blocks_;
    bool early = overlaps && !clears;
    const auto add = [&](const Launch& which, const void* first, const void* second = nullptr) {
      launch(which, stream, early, first, second);
      early = overlaps;
    };
    const auto count = [](Index number) { return static_cast<unsigned>(number); };
    if (clears) fill_with_zeros(arguments_.claimed, 4, stream);
    if (converts()) {
      const Index most = std::max(conversion_.tensors[0].count, conversion_.tensors[1].count);
      const Index blocks = std::min<Index>(most / 8 / kConvertThreads + 1, 1 << 16);
      add({kernels.convert, count(blocks), kConvertThreads, 0, 3}, &conversion_);
    }
    if (features_.quantised) {
      const Index query_tiles = p_.group * ceil_div(p_.queries, plan_.tiling.keys);
      const Index blocks = p_.batch * p_.kv_heads * (query_tiles + plan_.grid.key_tiles);
      add({kernels.quantise, count(blocks), kConvertThreads}, &arguments_, &quantising_);
    }
    if (survey_blocks_) add({kernels.survey, count(survey_blocks_), kSurveyThreads}, &arguments_);
    const Tiling& tiling = plan_.tiling;
    const TensorMaps maps = tiling.path == kHopper ? tensor_maps() : TensorMaps{};
    add({kernels.attend, count(plan_.blocks), count(tiling.threads), count(tiling.shared_bytes)},
        &arguments_, tiling.path == kHopper ? static_cast<const void*>(&maps) : &step_);
    if (const int splits = plan_.grid.splits; splits > 1) {
      const int columns = merged_columns(splits);
      const Index down = std::min<Index>(ceil_div(p_.value_size, columns), 64);
      add({kernels.merge, count(rows()), count(columns * ceil_div(splits, kMergedSplits)), 0,
           count(down)},
          &arguments_);
    }
  }

 private:
  Index rows() const { return p_.batch * p_.kv_heads * p_.group * p_.queries; }
  bool converts() const { return operand_bytes(features_.operands) != bytes_of(p_.query.type); }

  // A copy keeps its tensor's layout.
  void lay_out_copies(Scratch& scratch) {
    auto* tensor = conversion_.tensors;
    const auto copy = [&](const View& view, const Index(&shape)[4]) {
      const Index count = stored_elements(view, shape);
      *tensor = {view.data, scratch.take<char>(2 * count), count};
      return View{tensor++->to,          features_.operands == kHalf ? Type::f16 : Type::bf16,
                  view.batch_stride / 2, view.head_stride / 2,
                  view.row_stride / 2,   view.column_stride / 2};
    };
    arguments_.problem.query = copy(p_.query, shapes_.query);
    arguments_.problem.key = copy(p_.key, shapes_.key);
    arguments_.problem.value = copy(p_.value, shapes_.value);
  }

  void lay_out_integers(Scratch& scratch) {
    const auto copy = [&](const Index(&shape)[4]) {
      const Index row = plan_.tiling.slice, head = shape[2] * row, entry = shape[1] * head;
      return View{scratch.take<char>(shape[0] * entry), Type::i8, entry, head, row, 1};
    };
    quantising_ = {p_.query, p_.key, copy(shapes_.query), copy(shapes_.key)};
    arguments_.rounded_queries = scratch.take<RoundedQuery>(rows());
    const Index tiles = p_.batch * p_.kv_heads * plan_.grid.key_tiles;
    arguments_.key_steps = scratch.take<float>(tiles * plan_.tiling.keys);
    arguments_.lane_steps = scratch.take<float>(tiles * 4);
  }

  // Whether a term may hide tiles that the kernel cannot prove hidden by itself.
  bool needs_survey() const {
    return plan_.worth_surveying &&
           std::any_of(p_.terms, p_.terms + p_.term_count, [&](const Term& term) {
             if (term.action == Action::floor || term.action == Action::zero) return false;
             if (term.indexing >= 0) return true;
             if (term.bias || term.mask || (term.slopes && plan_.tiling.path != kDecode))
               return true;
             const bool cuts = term.offset || term.left < p_.queries + term.shift ||
                               term.shift + term.right + plan_.tiling.keys < p_.keys;
             return cuts && term.action == Action::add && term.fill <= kLikelyHidden &&
                    arguments_.any_score + term.fill > kLikelyHidden;
           });
  }

  void lay_out_survey(Scratch& scratch) {
    const Grid& grid = plan_.grid;
    // The survey reads the keys as they are before the kernel writes or converts any.
    // Packed tokens have lost their padding, so only a band is likely to need norms there.
    const bool is_banded =
        any_term(features_, [](const TermFeatures& x) { return x.left || x.right; });
    const bool has_keys =
        !step_.key && p_.key.type == p_.query.type && (!arguments_.tokens || is_banded);
    survey_blocks_ = has_keys ? p_.batch * p_.kv_heads * grid.key_tiles : 0;
    if (has_keys) arguments_.key_norms = scratch.take<float>(survey_blocks_);
    for (int t = 0; t < p_.term_count; ++t) {
      if (!features_.terms[t].is_surveyed()) continue;
      const Term& term = p_.terms[t];
      const Indexing x = term.indexing < 0 ? Indexing{} : p_.indexings[term.indexing];
      const View offset = x.regions ? term.offset : View{};
      const auto varies = [&](Index View::* stride) {
        const auto views = {term.bias, term.mask, offset,  x.labels,
                            x.least,   x.most,    x.table, x.row_index};
        return std::any_of(views.begin(), views.end(),
                           [&](const View& view) { return view.*stride; });
      };
      const bool by_head = varies(&View::head_stride);
      const bool by_row = varies(&View::row_stride) || (by_head && grid.pack > 1);
      Summaries& s = arguments_.summaries[t];
      s.batches = varies(&View::batch_stride) ? static_cast<int>(p_.batch) : 1;
      s.units = by_head ? grid.units : 1;
      s.row_tiles = by_row ? grid.row_tiles : 1;
      const Index count = Index{s.batches} * s.units * s.row_tiles * grid.key_tiles;
      s.data = scratch.take<Summary>(count);
      survey_blocks_ += count;
    }
    if (survey_blocks_ > INT32_MAX) throw std::runtime_error("the masks are too large for CUDA");
  }

  TensorMaps tensor_maps() const {
    const Problem& p = arguments_.problem;
    const Tiling& tiling = plan_.tiling;
    const bool quantised = features_.quantised;
    Shapes shapes = shapes_;
    if (quantised) shapes.query[3] = shapes.key[3] = tiling.slice / 2;  // pairs of bytes
    return {map_tensor(quantised ? quantising_.rounded_query : p.query, shapes.query, tiling.rows),
            map_tensor(quantised ? quantising_.rounded_key : p.key, shapes.key, tiling.keys),
            map_tensor(p.value, shapes.value, tiling.keys)};
  }

  const Problem& p_;
  const DecodingStep& step_;
  const Features& features_;
  Plan plan_;
  const Shapes shapes_;
  Arguments arguments_{};
  Conversion conversion_{};
  Quantising quantising_{};
  Index survey_blocks_ = 0;
};

Limits limits_of(const Gpu& gpu, const Overrides& overrides) {
  Limits limits = gpu.limits;
  limits.wgmma &= overrides.wgmma;
  if (overrides.multiprocessors) limits.multiprocessors = overrides.multiprocessors;
  return limits;
}

}  // namespace

Overrides read_overrides() {
  const std::string path = variable("FUSION_PASS_CUDA_PATH");
  if (!path.empty() && path != "sm_80" && path != "best")
    throw std::invalid_argument("FUSION_PASS_CUDA_PATH must be best or sm_80");
  return {path != "sm_80", variable("NVIDIA_TF32_OVERRIDE") != "0",
          count_variable("FUSION_PASS_CUDA_MULTIPROCESSORS")};
}

Variant variant_of(Problem p, const Overrides& overrides, const ContextScope& context) {
  p.queries = std::max<Index>(p.queries, 1);
  p.keys = std::max<Index>(p.keys, 1);
  const Limits limits = limits_of(Gpu::of(context), overrides);
  const Features features = features_of(p, overrides.tf32, limits);
  return {features, make_plan(features, sizes_of(p), limits).tiling};
}

void run(const Job& job, const Overrides& overrides, Stream stream, const ContextScope& context,
         const Allocate& allocate) {
  const Problem& p = job.problem;
  if (p.has_no_output()) return;
  if (!p.keys) {
    const Index count = p.batch * p.kv_heads * p.group * p.queries * p.value_size;
    return fill_with_zeros(p.output.data, count * bytes_of(p.output.type), stream);
  }
  Gpu& gpu = Gpu::of(context);
  const Limits limits = limits_of(gpu, overrides);
  const Features features = features_of(p, overrides.tf32, limits);
  Sizes sizes = sizes_of(p);
  const Plan plan = make_plan(features, sizes, limits);
  const Kernels& kernels = gpu.kernels({features, plan.tiling});

  Queue call(job, features, plan);
  Scratch needed;
  call.lay_out(needed);
  if (needed.bytes) {
    Scratch scratch{allocate(needed.bytes)};
    call.lay_out(scratch);
  }
  // A captured graph must serve any length. Its scratch memory is taken in the runs before it too,
  // since an arena cannot grow during a capture.
  if ((sizes.keys = job.likely_keys) && !is_being_captured(stream))
    call.split_as(make_plan(features, sizes, limits));
  call.queue(kernels, gpu, stream);
}

}  // namespace fusion_pass::cuda
