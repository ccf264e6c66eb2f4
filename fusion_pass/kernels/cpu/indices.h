// Checks a call's indices into its terms' tables.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "problem.h"

namespace fusion_pass::cpu {

// Throws if one is out of range. Drops a key index that only counts the keys.
inline void check_tables(Problem& p) {
  for (Indexing& x : p.indexings) {
    if (!x.table || !p.keys || p.has_no_output()) continue;
    Index first = 0, last = p.keys - 1;
    if (x.key_index) {
      bool counts = true;
      first = last = x.key_index.column(0, 0);
      for (Index j = 0; j < p.keys; ++j) {
        const Index index = x.key_index.column(0, j);
        first = std::min(first, index), last = std::max(last, index), counts &= index == j;
      }
      if (counts) x.key_index = {};
    }
    const View& rows = x.row_index;
    for (Index b = 0; b < (rows.batch_stride ? p.batch : 1); ++b) {
      for (Index h = 0; h < (rows.head_stride ? p.kv_heads * p.group : 1); ++h) {
        for (Index i = 0; i < (rows.row_stride ? p.queries : 1); ++i) {
          const Index row = *reinterpret_cast<const Index*>(rows.row(b, h, i));
          const auto is_modest = [](Index n) { return -kUnbounded < n && n < kUnbounded; };
          if (!is_modest(row) || !is_modest(first) || !is_modest(last) || row + first < 0 ||
              row + last >= x.elements)
            throw std::invalid_argument("query " + std::to_string(i) +
                                        " reads outside a table of " + std::to_string(x.elements) +
                                        " elements");
        }
      }
    }
  }
}

}  // namespace fusion_pass::cpu
