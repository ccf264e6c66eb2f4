// Turns an item's number into its rows, and the tiles of keys that they must visit.
#pragma once

#include "cuda/device/skipping.cuh"

namespace fusion_pass::cuda {

struct Visit {
  int key, keys;  // a tile's first, and how many there are from it on
  bool plain;
};

struct Item {
  RowTile tile;
  int split, keys;
  int first, count;            // the key tiles to visit, which wrap round past the last
  int plain_begin, plain_end;  // key tiles that no band, mask or bias touches
  Omission omission;           // the last split answers for it

  // The last tile goes first: it is the nearest to a causal row, and often has its best scores.
  INLINE int key_tile(const Grid& grid, int step) const {
    const int index = first + count - 1 - step;
    return kTerms && index >= grid.key_tiles ? index - grid.key_tiles : index;
  }

  INLINE Visit visit(const Grid& grid, int step) const {
    const int index = key_tile(grid, step);
    return {index * kKeys, keys - index * kKeys,
            !kTerms || (index >= plain_begin && index < plain_end)};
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

// Narrows an item to the span of the tiles that do not look hidden. Each lane judges one tile.
INLINE void leave_out_hidden(const Arguments& a, float level, Item& item) {
  const Problem& p = a.problem;
  const int tiles = a.grid.key_tiles;
  const Outlook outlook(a, item.tile);
  const Index first_norm = (item.tile.batch * p.kv_heads + item.tile.kv_head(p)) * tiles;
  int begin = tiles, end = 0;
  item.plain_begin = item.plain_end = tiles;
  Ceiling ceiling = Ceiling::none();
  float key_norm = 0;
  constexpr int kAtOnce = kPath == kDecode ? 4 : 1;  // there nothing hides the wait for the survey
  _Pragma("unroll 1") for (int first = 0; first < tiles; first += 32 * kAtOnce) {
    float norms[kAtOnce];
    Verdict verdicts[kAtOnce];
    UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const int tile = min(first + 32 * i + lane(), tiles - 1);
      norms[i] = a.key_norms ? a.key_norms[first_norm + tile] : INF;
      verdicts[i] =
          outlook.judge(tile, [&](auto which) { return surveyed(which, a, item.tile, tile); });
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

      const int base = first + 32 * i, tile = base + lane();
      if (const Word visible = __ballot_sync(kWarp, tile < tiles && !hidden)) {
        begin = min(begin, base + __ffs(visible) - 1);
        end = base + 32 - __clz(visible);
      }
      if (const Word plain = __ballot_sync(kWarp, tile < tiles && verdicts[i].plain))
        item.plain_begin = min(item.plain_begin, base + __ffs(plain) - 1);
      if (const Word touched = __ballot_sync(kWarp, !verdicts[i].plain && tile > item.plain_begin))
        item.plain_end = min(item.plain_end, base + __ffs(touched) - 1);
    }
  }
  ceiling = {max_across(ceiling.added), max_across(ceiling.fixed)};
  const bool certain = ceiling.at(0) == -INF;
  if (begin >= end) begin = 0, end = certain ? 1 : tiles;  // no key is visible
  item.first = begin, item.count = end - begin;
  item.omission = {certain ? 0 : tiles - item.count, ceiling, max_across(key_norm)};
}

// For a whole warp. Tiles whose terms take more than -level from the scores look hidden.
INLINE Item plan_item(const Arguments& a, int number, float level = kLikelyHidden) {
  const Grid& grid = a.grid;
  Item item{};
  item.tile = row_tile_of(a, Word(number) / grid.splits);
  item.split = Word(number) % grid.splits;
  item.count = grid.key_tiles, item.keys = a.problem.keys;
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
    if (!item.count) item.count = 1, item.keys = 0;  // a tile with no keys writes an empty part
  }
  return item;
}

}  // namespace fusion_pass::cuda
