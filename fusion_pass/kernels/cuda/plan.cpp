#include "cuda/plan.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

namespace fusion_pass::cuda {
namespace {

constexpr int kReservedShared = 1024;  // the driver's, for each block
constexpr int kLargestTile = 256;      // features whose accumulators fit the registers
constexpr Index kLongest = Index{1} << 29;
constexpr int kHopperRows[] = {128, 192, 256};

int decode_rows(const Sizes& sizes) { return sizes.group > 32 ? 64 : sizes.group > 16 ? 32 : 16; }

int list_bytes(const Features& f) { return f.term_count ? kListBytes : 0; }

// Equal parts of at most `most`.
int part_of(int size, int most) { return round_up(ceil_div(size, ceil_div(size, most)), 16); }

// The shared memory of a block, if so many are to share a multiprocessor.
int room_for(int blocks, const Limits& limits) {
  return std::min(limits.shared_per_block,
                  limits.shared_per_multiprocessor / blocks - kReservedShared);
}

// Large heads and dense biases need the registers that more warpgroups would take.
bool has_choice_of_rows(const Features& f) {
  const bool dense = any_term(
      f, [](const TermFeatures& term) { return term.bias == kDense || term.is_indexed(); });
  return std::max(f.head_size, f.value_size) <= 64 && !dense;
}

// A small head's softmax outlasts its products, so more warpgroups than two do more in little more
// time. The rows that they waste, and the last wave of items, decide how many are best.
int hopper_rows(const Features& f, const Sizes& sizes, const Limits& limits) {
  if (!has_choice_of_rows(f)) return kHopperRows[0];
  const bool banded = any_term(f, [](const TermFeatures& term) { return term.right; });
  const auto cost = [&](int rows) {
    const double item = rows == 128 ? 7 : rows == 192 ? 8 : 11;  // measured, and relative
    const Index items = sizes.batch * sizes.kv_heads * sizes.group * ceil_div(sizes.queries, rows);
    // A band's edge is as wide as the rows are many, and its tiles are slow.
    return item * ceil_div(items, limits.multiprocessors) * (sizes.keys + banded * 3 * rows);
  };
  return *std::min_element(std::begin(kHopperRows), std::end(kHopperRows),
                           [&](int a, int b) { return cost(a) < cost(b); });
}

struct Stages {
  int keys, queries;  // how many tiles of K and V, and of Q, shared memory holds at once
};
constexpr Stages kDeepestFirst[] = {{8, 2}, {4, 3}, {3, 2}, {2, 2}, {2, 1}};

// The widest tile of keys that the registers allow, in as many stages as shared memory holds.
std::optional<Tiling> hopper_tiling(const Features& f, int rows, const Limits& limits) {
  if (!suits_hopper(f, limits)) return {};
  const int query_row = round_up(f.head_size * (f.quantised ? 1 : 2), 2 * kPanel);  // in bytes
  const int value_row = 2 * round_up(f.value_size, kPanel);
  Tiling tiling{};
  tiling.path = kHopper;
  tiling.threads = 128 + 2 * rows;  // a warpgroup that feeds, and one for each 64 rows
  tiling.rows = rows;
  tiling.slice = round_up(f.head_size, f.quantised ? 32 : 16);
  tiling.chunk = round_up(f.value_size, 16);
  const bool has_registers_for_128_keys = f.value_size <= 128 && rows <= 192;
  tiling.resident = 1;
  for (tiling.keys = has_registers_for_128_keys ? 128 : 64; tiling.keys >= 64; tiling.keys /= 2) {
    for (const Stages stages : kDeepestFirst) {
      tiling.stages = stages.keys;
      tiling.query_stages = stages.queries;
      tiling.shared_bytes = stages.queries * rows * query_row +
                            stages.keys * tiling.keys * (query_row + value_row) +
                            hidden_stages(f, rows) * tiling.keys * query_row + kControlBytes +
                            kHopperSlots * list_bytes(f);
      if (tiling.shared_bytes <= limits.shared_per_block) return tiling;
    }
  }
  return {};
}

struct Tile {
  int rows, keys;
};
constexpr Tile kLargestFirst[] = {{128, 128}, {128, 64}, {128, 32}, {64, 64}, {64, 32}, {64, 16}};

// A block that holds at most `features` of Q and K, and of V, at once. None if its registers spill.
std::optional<Tiling> mma_block(const Features& f, const Sizes& sizes, Tile tile, int features) {
  const bool decoding = is_decoding(sizes);
  const int fragments = decoding ? 1 : tile.rows / 64;  // of 16 rows, in each warp
  Tiling tiling{};
  tiling.path = decoding ? kDecode : kAmpere;
  tiling.rows = decoding ? decode_rows(sizes) : tile.rows;
  const int parts = decoding ? std::min(64 / tiling.rows, tile.keys / 16) : 1;  // of the keys
  tiling.threads = 2 * tiling.rows * parts / fragments;
  tiling.keys = tile.keys;
  tiling.slice = part_of(f.head_size, f.head_size <= features ? features : std::min(features, 128));
  tiling.chunk = part_of(f.value_size, features);
  tiling.stages = tiling.query_stages = 1;
  const int bytes = operand_bytes(f.operands);
  // A cache of another type is converted into one more buffer.
  const auto buffers = [&](int columns, int type) {
    const int operands = columns * bytes + kRowPadding;
    const int stored = columns * static_cast<int>(bytes_of(Type(type))) + kRowPadding;
    return tile.keys * (type == f.output_type ? operands : operands + stored);
  };
  tiling.shared_bytes = tiling.rows * (tiling.slice * bytes + kRowPadding) +
                        buffers(tiling.slice, f.key_type) + buffers(tiling.chunk, f.value_type);
  if (parts > 1)
    tiling.shared_bytes =
        std::max(tiling.shared_bytes, parts * tiling.rows * part_bytes(tiling.chunk));
  tiling.shared_bytes += kItemBytes + list_bytes(f);
  // A fragment's scores and its output both stay in registers.
  const int most_columns = f.operands == kSplitTf32         ? 192
                           : operand_bytes(f.operands) == 2 ? 384
                                                            : 320;
  if (fragments * (tile.keys / parts + tiling.chunk) > most_columns) return {};
  return tiling;
}

// The first that fits. Whole heads matter most. Next comes sharing the multiprocessor, so that one
// block computes while another waits, and then the size of the tile.
Tiling mma_tiling(const Features& f, const Sizes& sizes, const Limits& limits) {
  for (int features = kLargestTile; features >= 16; features /= 2) {
    for (const int blocks : {2, 1}) {
      for (const Tile tile : kLargestFirst) {
        std::optional<Tiling> tiling = mma_block(f, sizes, tile, features);
        if (!tiling || tiling->shared_bytes > room_for(blocks, limits)) continue;
        tiling->resident = blocks;
        return *tiling;
      }
    }
  }
  throw std::runtime_error("this GPU has too little shared memory");
}

Tiling tiling_for(const Features& f, const Sizes& sizes, const Limits& limits, int hopper_rows) {
  std::optional<Tiling> hopper;
  if (!is_decoding(sizes)) hopper = hopper_tiling(f, hopper_rows, limits);
  return hopper ? *hopper : mma_tiling(f, sizes, limits);
}

// Splits the keys while there are too few items to fill the device.
Index key_splits(const Tiling& tiling, Index items, Index key_tiles, Index slots) {
  const Index most = tiling.path != kDecode ? key_tiles / 4 : key_tiles <= 2 ? 1 : key_tiles;
  return std::max<Index>(1, std::min({slots / items, most, Index{kMostSplits}}));
}

}  // namespace

bool is_decoding(const Sizes& sizes) {
  return sizes.queries == 1 || sizes.group * sizes.queries <= 2 * decode_rows(sizes);
}

bool suits_hopper(const Features& f, const Limits& limits) {
  const bool zeroes = any_term(f, [](const TermFeatures& term) { return term.zeroes(); });
  return limits.wgmma && !zeroes && operand_bytes(f.operands) == 2 && f.aligned &&
         std::max(f.head_size, f.value_size) <= kLargestTile;
}

std::vector<Tiling> tilings(const Features& f, const Sizes& sizes, const Limits& limits) {
  std::vector<Tiling> all;
  for (const int rows : kHopperRows)
    if (all.empty() || has_choice_of_rows(f)) all.push_back(tiling_for(f, sizes, limits, rows));
  return all;
}

Plan make_plan(const Features& f, const Sizes& sizes, const Limits& limits) {
  if (limits.capability < 80)
    throw std::runtime_error(
        "the CUDA kernel needs a GPU of compute capability 8.0 or newer, and this one has " +
        std::to_string(limits.capability / 10) + "." + std::to_string(limits.capability % 10) +
        "; use the CPU provider, or run the model without the library");
  if (std::max(sizes.queries * sizes.group, sizes.keys) > kLongest)
    throw std::runtime_error("the CUDA kernel takes at most 2^29 keys, and rows for a KV head");
  const Tiling tiling = tiling_for(f, sizes, limits, hopper_rows(f, sizes, limits));

  const Index pack = tiling.path == kDecode ? sizes.group : 1;
  const Index units = sizes.kv_heads * sizes.group / pack, rows = sizes.queries * pack;
  const Index row_tiles = ceil_div(rows, tiling.rows),
              key_tiles = ceil_div(sizes.keys, tiling.keys);
  const Index chunks = ceil_div(f.value_size, tiling.chunk);
  const Index slots = Index{limits.multiprocessors} * tiling.resident;
  const Index tiles = sizes.batch * units * row_tiles;
  const Index splits = key_splits(tiling, tiles * chunks, key_tiles, slots);
  if (tiles * splits * chunks > kLongest)
    throw std::runtime_error("the CUDA kernel takes at most 2^29 tiles of rows");

  // Items of equal work go head by head. Others go longest first, among as many heads as L2 holds.
  const bool uneven = any_term(f, [](const TermFeatures& term) {
    return term.right || term.bias == kDense || term.mask == kDense || term.is_indexed();
  });
  const Index head_bytes = sizes.keys * (f.head_size + f.value_size) * operand_bytes(f.operands);
  const bool is_short_band = tiling.path == kHopper && has_only_bands(f) && !f.lengths &&
                             sizes.keys <= (tiles <= slots ? 1024 : 512);
  const Index cached = limits.l2_bytes / (is_short_band ? 2 : 3);
  const Index fitting = std::max<Index>(1, cached / head_bytes) * sizes.group / pack;
  const Index section =
      uneven ? ceil_div(sizes.batch * units, ceil_div(sizes.batch * units, fitting)) : 1;

  const auto narrow = [](Index number) { return static_cast<int>(number); };
  return {
      tiling,
      {narrow(units), narrow(pack), narrow(rows), narrow(row_tiles), narrow(key_tiles),
       narrow(splits), narrow(tiles * splits), narrow(section)},
      narrow(tiling.path == kHopper ? std::min(tiles * splits, slots) : tiles * splits * chunks),
      key_tiles > 1 && tiles * key_tiles >= 4 * slots,
      is_short_band};
}

}  // namespace fusion_pass::cuda
