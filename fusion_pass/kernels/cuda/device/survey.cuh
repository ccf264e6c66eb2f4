// The pass before attention that reads each bias and mask once, and the keys that they may hide.
#pragma once

#include "cuda/device/skipping.cuh"

namespace fusion_pass::cuda {

INLINE float max_across_block(float value) {
  __shared__ float of_warp[kSurveyThreads / 32];
  value = max_across(value);
  __syncthreads();
  if (lane() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return max_across<kSurveyThreads / 32>(of_warp[lane() % (kSurveyThreads / 32)]);
}

// Shares out a tensor's distinct elements within a tile's first rows: see(row's address, key).
template <int Spread, typename See>
INLINE void scan(const Arguments& a, const View& view, const RowTile& tile, int rows, int key_tile,
                 See see) {
  constexpr int kColumns = Spread == kPerRow ? 1 : kKeys, kStep = kSurveyThreads / kColumns;
  constexpr int kAtOnce = Spread == kDense && kPath != kDecode ? 32 : 1;
  const int key = Spread == kPerRow ? 0 : key_tile * kKeys + threadIdx.x % kColumns;
  if (key >= a.problem.keys) return;
  if (Spread == kPerKey) rows = 1;
  const char* first = tile.row(a.grid, 0).in(view);
#pragma unroll kAtOnce
  for (int within = threadIdx.x / kColumns; within < rows; within += kStep)
    see(kPath == kDecode ? tile.row(a.grid, within).in(view) : first + within * view.row_stride,
        key);
}

template <typename Which>
INLINE Summary summarise(Which which, const Arguments& a, const RowTile& tile, int rows,
                         int key_tile) {
  constexpr TermFeatures f = FEATURES_OF(which);
  const Term& term = a.problem.terms[Which::value];
  Summary s{f.bias ? -INF : 0, !f.mask, false, false};
  if constexpr (f.bias) {
    scan<f.bias>(a, term.bias, tile, rows, key_tile, [&](const char* row, int key) {
      const float bias = load<Type(FEATURES_OF(which).bias_type)>(row, key);
      s.gain = fmaxf(s.gain, fminf(bias, INF));  // which makes NaN infinite
      s.biases |= bias != 0;
    });
    s.gain = max_across_block(s.gain), s.biases = __syncthreads_or(s.biases);
  }
  if constexpr (f.mask) {
    scan<f.mask>(a, term.mask, tile, rows, key_tile, [&](const char* row, int key) {
      constexpr Type kType = FEATURES_OF(which).mask_type();
      const bool kept = load<kType>(row, key) != 0;
      s.keeps |= kept, s.drops |= !kept;
    });
    s.keeps = __syncthreads_or(s.keeps), s.drops = __syncthreads_or(s.drops);
  }
  if constexpr (f.is_indexed()) {
    Summary own{-INF, false, false, false};
    _Pragma("unroll 4") for (int within = threadIdx.x / kKeys; within < rows;
                             within += kSurveyThreads / kKeys) {
      float gain = 0;
      bool kept = true;
      RowIndexing<Which::value>(a.problem, tile.row(a.grid, within))
          .see(key_tile * kKeys + threadIdx.x % kKeys, gain, kept);
      own = {fmaxf(own.gain, fminf(gain, INF)), own.keeps || kept, own.drops || !kept,
             own.biases || gain != 0};
    }
    s.gain = fminf(s.gain + max_across_block(own.gain), INF);
    s.keeps &= bool(__syncthreads_or(own.keeps));
    s.drops |= bool(__syncthreads_or(own.drops)), s.biases |= bool(__syncthreads_or(own.biases));
  }
  return s;
}

template <typename Which>
INLINE Summary survey_tile(Which which, const Arguments& a, const RowTile& tile, int key_tile) {
  constexpr TermFeatures f = FEATURES_OF(which);
  // With nothing else to hide a tile, one row of a position bias shows all that matters.
  if constexpr (kTerms == 1 && f.bias == kDense && !f.mask && !f.slopes && !f.is_indexed()) {
    const Summary sample = summarise(which, a, tile, 1, key_tile);
    if (sample.biases && sample.gain > kLikelyHidden) return {INF, true, false, true};
  }
  return summarise(which, a, tile, tile.count(a.grid), key_tile);
}

constexpr bool kRowsMatter = any_term(kVariant.features, [](TermFeatures f) {
  return f.left || f.right || f.slopes || f.bias == kDense || f.mask == kDense || f.is_indexed();
});

// A guess from one row near each end of one head. A wrong one costs only time.
INLINE bool norm_may_help(const Arguments& a, int batch, int kv_head, int key_tile) {
  const int unit = kPath == kDecode ? kv_head : kv_head * int(a.problem.group);
  constexpr int kEnds = kRowsMatter ? 2 : 1;
  bool helps = false;
  _Pragma("unroll 1") for (int end = 0; end < min(a.grid.row_tiles, kEnds) && !helps; ++end) {
    const RowTile tile{batch, unit, end * (a.grid.row_tiles - 1)};
    const Verdict verdict = Outlook(a, tile).judge(
        key_tile, [&](auto which) { return summarise(which, a, tile, 1, key_tile); });
    helps = verdict.ceiling.at(0) <= kBoldLevel && needs_norms(a, verdict.ceiling);
  }
  return helps;
}

INLINE float largest_key_norm(const Arguments& a, int batch, int kv_head, int key_tile) {
  const Problem& p = a.problem;
  constexpr int kLanes = 8, kStep = kSurveyThreads / kLanes;  // the lanes that share a key
  float most = 0;
  UNROLL for (int within = 0; within < kKeys; within += kStep) {
    const Index key = key_tile * kKeys + min(within + int(threadIdx.x) / kLanes, kKeys - 1);
    const char* row = p.key.row(batch, kv_head, max(0, stored_row(a, batch, min(key, p.keys - 1))));
    float squares = 0;
    if constexpr (kAligned) {
      _Pragma("unroll 4") for (int base = 0; base < kHeadSize * kBytes / 16; base += kLanes) {
        const int at = base + threadIdx.x % kLanes;
        if (at < kHeadSize * kBytes / 16)
          squares += sum_of_squares(__ldg(reinterpret_cast<const uint4*>(row) + at));
      }
    } else {
      for (int at = threadIdx.x % kLanes; at < kHeadSize; at += kLanes)
        squares += load<kOperandType>(row, at) * load<kOperandType>(row, at);
    }
    most = fmaxf(most, sum_across<kLanes>(squares));
  }
  return norm_of(max_across_block(most));
}

// One block for each summary, term after term, and then one for each norm.
extern "C" __global__ __launch_bounds__(kSurveyThreads) void survey(
    const __grid_constant__ Arguments a) {
  if constexpr (kTerms > 0) {
    await_previous_kernel();
    let_next_kernel_start();
    if (a.claimed && blockIdx.x == 0 && threadIdx.x == 0) *a.claimed = 0;
    const int tiles = a.grid.key_tiles, key_tile = blockIdx.x % tiles;
    int line = blockIdx.x / tiles;
    for_terms([&](auto which) {
      if constexpr (FEATURES_OF(which).is_surveyed()) {
        const Summaries& s = a.summaries[which.value];
        const int lines = s.batches * s.units * s.row_tiles, unit = line / max(s.row_tiles, 1);
        if (line >= 0 && line < lines) {
          const RowTile tile{unit / s.units, unit % s.units, line % s.row_tiles};
          const Summary summary = survey_tile(which, a, tile, key_tile);
          if (threadIdx.x == 0) s.data[line * tiles + key_tile] = summary;
        }
        line -= lines;
      }
    });
    if (line < 0) return;
    const int batch = line / int(a.problem.kv_heads), kv_head = line % int(a.problem.kv_heads);
    const float norm = norm_may_help(a, batch, kv_head, key_tile)
                           ? largest_key_norm(a, batch, kv_head, key_tile)
                           : INF;
    if (threadIdx.x == 0) a.key_norms[line * tiles + key_tile] = norm;
  }
}

}  // namespace fusion_pass::cuda
