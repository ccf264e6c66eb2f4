// What a call does before it attends: it rotates Q and K, and puts the new rows into the cache.
// docs/op.md gives the meaning. The host and the CUDA device both read this file.
#pragma once

#include "problem.h"

namespace fusion_pass {

// The sizes of Q, K or V once the rotary tables have stretched it, and the rows of its past.
struct Extent {
  Index batch = 0, heads = 0, rows = 0, columns = 0, past_rows = 0;
};

// Writes the tensor `to` from new rows, and perhaps older ones.
struct Move {
  View fresh, past, to;
  View scales;  // an int8 `to` is divided by them, and any other multiplied
  View starts;  // where each sequence's new rows go, if not to `start`
  Extent size;
  Index rows, start = 0, heads_per_scale = 1;
  bool rotates = false;

  bool is_in_place() const { return size.past_rows && past.data == to.data; }
  Index start_of(Index entry) const { return starts ? starts.start(entry, size.rows) : start; }
  Index written_rows() const { return is_in_place() ? size.rows : rows; }
};

struct Rotation {
  View cos, sin, positions;
  Index rotated = 0, table_rows = 0;
  bool interleaved = false;
  bool pairs_share = false;  // the tables have one column for each pair of features

  Index position(Index entry, Index row, Index new_rows) const {
    if (positions.is_last()) return positions.start(entry, new_rows) + row;
    return positions ? positions.integer(entry, row) : row;
  }
};

struct Step : Rotation {
  View past_key, past_value, present_key, present_value, key_scales, value_scales;
  View extent, last, starts;
  View slots;  // with packed tokens: for each place in the padded batch, its row or -1
  bool has_cache = false, clears = false;
  Extent query, key, value;
};

// In `problem`, the key and the value are the new ones, but `keys` counts the cache's too. With
// packed tokens its sizes are the padded batch's, and its matrices have `step.query.rows` rows.
struct Call {
  Problem problem;
  Step step;
};

}  // namespace fusion_pass
