// Turns an item's number into its rows, and the tiles of keys that they must visit.
#pragma once

#include "cuda/device/skipping.cuh"

namespace fusion_pass::cuda {

struct Visit {
  int key, keys;  // a tile's first, and how many there are from it on
  bool plain;

  INLINE bool is_bare() const { return plain && keys >= kKeys; }
};

// With terms, an item has a list in shared memory: the tiles that look visible in rising order,
// and then the others. If there are too many tiles, each entry stands for 2^shift of them.
using Entry = unsigned short;
constexpr Entry kPlain = 1 << 15;  // no band, mask or bias touches the entry's tiles

struct Item {
  RowTile tile;
  int split, keys;
  int first, count;   // the tiles to visit, or with terms their places in the list
  int list, shift;    // the list's offset in shared memory
  Omission omission;  // the last split answers for it

  INLINE Entry* entries() const { return reinterpret_cast<Entry*>(shared_memory + list); }

  // The last tile goes first: it is the nearest to a causal row, and often has its best scores.
  INLINE Visit visit(int step) const {
    int index = first + count - 1 - step;
    Entry entry = kPlain;
    if constexpr (kTerms > 0) {
      entry = entries()[index >> shift];
      index += (entry % kPlain - (index >> shift)) * (1 << shift);
    }
    return {index * kKeys, keys - index * kKeys, entry >= kPlain};
  }
};

// Within a section the last rows go first, as under a causal mask they have the most work.
INLINE RowTile row_tile_of(const Arguments& a, Word number) {
  const Grid& grid = a.grid;
  const Word all_units = Word(a.problem.batch) * grid.units;
  const Word before = number / (grid.section * grid.row_tiles) * grid.section;
  const Word size = min(Word(grid.section), all_units - before);
  const Word within = number - before * grid.row_tiles, unit = before + within % size;
  return {int(unit / grid.units), int(unit % grid.units), grid.row_tiles - 1 - int(within / size)};
}

template <typename Which>
INLINE Summary surveyed(Which which, const Arguments& a, const RowTile& tile, int key_tile) {
  constexpr TermFeatures f = FEATURES_OF(which);
  const Summaries& s = a.summaries[Which::value];
  if (!s.data) return {f.may_add() ? INF : 0, true, f.may_drop(), f.may_add()};
  const Index unit = min(tile.batch, s.batches - 1) * s.units + min(tile.unit, s.units - 1);
  return s
      .data[(unit * s.row_tiles + min(tile.index, s.row_tiles - 1)) * a.grid.key_tiles + key_tile];
}

// Lists an item's tiles, and narrows it to those that do not look hidden. A lane judges an entry.
INLINE void leave_out_hidden(const Arguments& a, float level, Item& item) {
  const Problem& p = a.problem;
  const int tiles = item.count;
  const Outlook outlook(a, item.tile);
  const Index first_norm = (item.tile.batch * p.kv_heads + item.tile.kv_head(p)) * a.grid.key_tiles;
  item.shift = 32 - __clz((tiles - 1) / kListed);
  const int entries = (tiles - 1 >> item.shift) + 1;
  int visible = 0;
  Ceiling ceiling = Ceiling::none();
  float key_norm = 0;
  constexpr int kAtOnce = kPath == kDecode ? 4 : 1;  // there nothing hides the wait for the survey
  _Pragma("unroll 1") for (int first = 0; first < entries; first += 32 * kAtOnce) {
    float norms[kAtOnce] = {};
    Verdict verdicts[kAtOnce];
    _Pragma("unroll 1") for (int part = 0; part < 1 << item.shift; ++part) {
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const int tile = min((first + 32 * i + lane() << item.shift) + part, tiles - 1);
        norms[i] = fmaxf(norms[i], a.key_norms       ? a.key_norms[first_norm + tile]
                                   : a.measures_keys ? 0
                                                     : INF);
        const Verdict own =
            outlook.judge(tile, [&](auto which) { return surveyed(which, a, item.tile, tile); });
        verdicts[i] = part ? verdicts[i] | own : own;
      }
    }
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      Ceiling own = verdicts[i].ceiling;
      bool hidden = own.at(0) <= level;
      if (!needs_norms(a, own)) {
        own = {-INF, own.at(a.any_score)};
      } else if (hidden &= norms[i] < INF) {
        key_norm = fmaxf(key_norm, norms[i]);
      }
      if (hidden) ceiling = ceiling | own;

      const int entry = first + 32 * i + lane();
      const Word seen = __ballot_sync(kWarp, entry < entries && !hidden);
      const int before = visible + __popc(seen & (1u << lane()) - 1);
      if (entry < entries)
        item.entries()[hidden ? entries - 1 - (entry - before) : before] =
            entry | (verdicts[i].plain ? kPlain : 0);
      visible += __popc(seen);
    }
  }
  ceiling = {max_across(ceiling.added), max_across(ceiling.fixed)};
  const bool certain = ceiling.at(0) == -INF;
  if (!visible) visible = certain ? 1 : entries;
  item.count = visible << item.shift;
  item.omission = {certain ? 0 : entries - visible << item.shift, ceiling, max_across(key_norm)};
}

// For a whole warp. Tiles whose terms take more than -level from the scores look hidden.
INLINE Item plan_item(const Arguments& a, int number, int list, float level) {
  const Grid& grid = a.grid;
  Item item{};
  item.tile = row_tile_of(a, Word(number) / grid.splits);
  item.split = Word(number) % grid.splits;
  item.keys = keys_of(a.problem, item.tile.batch);
  item.count = max(1, (item.keys + kKeys - 1) / kKeys);
  item.list = list;
  if constexpr (kTerms > 0) leave_out_hidden(a, level, item);
  if (grid.splits > 1) {
    // For the proof, the last split must see a key of every row: it takes a band's whole edge.
    const int queries = item.tile.row(grid, kRows - 1).query - item.tile.row(grid, 0).query;
    const int edge = item.omission.tiles ? min((queries + kKeys - 1) / kKeys, item.count - 1) : 0;
    const int shared = item.count - edge;
    const int share = shared / grid.splits, shorter = grid.splits - shared % grid.splits;
    item.first += item.split * share + max(item.split - shorter, 0);
    item.count = share + (item.split >= shorter) + (item.split == grid.splits - 1 ? edge : 0);
    if (item.split != grid.splits - 1) item.omission.tiles = 0;
    if (!item.count) item.count = 1, item.first = item.keys = 0;  // so it writes an empty part
  }
  return item;
}

}  // namespace fusion_pass::cuda
