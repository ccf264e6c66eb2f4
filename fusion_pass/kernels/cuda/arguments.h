// What the kernels are launched with. The host and the device both read this file.
#pragma once

#include "step.h"

namespace fusion_pass::cuda {

// What a term's bias and mask hold within one tile. A flag that is false is certain.
struct alignas(8) Summary {
  float gain;  // no element of the bias is larger
  bool keeps, drops, biases;
};

// A term's summaries, as [batches][units][row_tiles][key tiles]. A size is 1 where it broadcasts.
struct Summaries {
  Summary* data;
  int batches, units, row_tiles;
};

// A unit is a query head, or in decoding the `pack` heads of a KV head, whose rows alternate.
// An item is one tile of a unit's rows, with one split of the keys.
struct Grid {
  int units, pack, rows, row_tiles, key_tiles, splits, items;
  int section;  // so many units, whose K and V fit the L2 cache, take their turns together
};

// A query's product with a key is that of their integers times their steps, plus `centre`.
struct alignas(8) RoundedQuery {
  float step, centre;
};

struct Arguments {
  Problem problem;
  Grid grid;
  float any_score;     // a bound on the scores that needs no look at Q and K
  int tokens;          // the rows of packed matrices
  bool measures_keys;  // the kernel finds the norms of hidden keys, in place of a survey
  // The survey's results, which are null if it did not run.
  Summaries summaries[kMaxTerms];
  float* key_norms;  // [batch][kv_heads][key_tiles]; infinite where it was not worth finding
  int* claimed;      // the items that blocks have taken beyond their first
  // Each split's unnormalised output [rows][splits][value_size], and its maximum and sum.
  float *partials, *statistics;
  // With 8-bit Q and K. For [batch][kv_heads][key_tiles] there is each key's step, and then one
  // for each lane of a quad: the step that all of its keys share, or 0 if they do not.
  RoundedQuery* rounded_queries;
  float *key_steps, *lane_steps;
};

struct alignas(128) TensorMap {
  char opaque[128];
};

struct TensorMaps {
  TensorMap query, key, value;
};

// The part of a call's step that the decoding kernel takes itself.
struct DecodingStep {
  Rotation rotation;
  bool rotates_queries = false;
  View key, value;  // new rows, for a cache that is in place
  View key_scales, value_scales, starts;
  Index new_rows = 0, start = 0, latest_start = 0;
};

static_assert(sizeof(Arguments) + sizeof(TensorMaps) + alignof(TensorMaps) <= 4096 &&
                  sizeof(Arguments) + sizeof(DecodingStep) <= 4096,
              "the most that a kernel may be passed");

// Q and K, and their 8-bit copies.
struct Quantising {
  View query, key, rounded_query, rounded_key;
};

// Q, K and V, each as one run of floats and its 16-bit copy.
struct Conversion {
  struct {
    const char* from;
    char* to;
    Index count;
  } tensors[3];
};

// Moves that do not depend on each other.
struct Moves {
  Step step;
  View lengths;
  Index keys;
  int count = 0;
  Move list[3] = {};
};

}  // namespace fusion_pass::cuda
