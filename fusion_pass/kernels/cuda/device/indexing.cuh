// A term's labels and its table, as one row sees them.
#pragma once

#include "cuda/device/rows.cuh"

namespace fusion_pass::cuda {

template <int T>
class RowIndexing {
 public:
  INLINE RowIndexing(const Problem& p, const Row& row) {
    if constexpr (kOwn.is_indexed()) {
      const Term& term = p.terms[T];
      const Indexing& x = *(x_ = p.indexings + term.indexing);
      last_key_ = int(p.keys) - 1;
      if constexpr (kOwn.labels) {
        constexpr Index kMost = ~0ull >> 1;
        labels_ = x.labels.row(row.batch, 0, 0);
        least_ = x.least ? integer(row.in(x.least)) : -kMost - 1;
        most_ = x.most ? integer(row.in(x.most)) : kMost;
      }
      if constexpr (kOwn.table) {
        table_ = x.table.row(row.batch, row.head, 0);
        start_ = integer(row.in(x.row_index));
      }
      if constexpr (kOwn.regions) {
        const Index diagonal = row.diagonal(p, term, kOwn.offset);
        first_ = clipped(diagonal - term.left), last_ = clipped(diagonal + term.right);
      }
    }
  }

  // An index that is out of range reads the nearest element.
  INLINE void see(int key, float& gain, bool& kept) const {
    if constexpr (kOwn.is_indexed()) key = min(key, last_key_);
    if constexpr (kOwn.labels) {
      const Index label = integer(labels_ + key * x_->labels.column_stride);
      kept &= (least_ <= label) & (label <= most_);
    }
    if constexpr (kOwn.table) {
      Index index = key;
      if constexpr (kOwn.key_index)
        index = integer(x_->key_index.data + key * x_->key_index.column_stride);
      index = max(Index{0}, min(start_ + index, x_->elements - 1));
      if constexpr (kOwn.regions) index += (key < first_ ? 0 : key > last_ ? 2 : 1) * x_->elements;
      const float element =
          load<Type(kOwn.table_type)>(table_ + index * bytes_of(Type(kOwn.table_type)));
      if constexpr (kOwn.has_keeps()) {
        kept &= element != 0;
      } else {
        gain += element;
      }
    }
  }

 private:
  static constexpr TermFeatures kOwn = kVariant.features.terms[T];

  static INLINE Index integer(const char* at) { return __ldg(reinterpret_cast<const Index*>(at)); }

  const Indexing* x_;
  const char *labels_, *table_;
  Index least_, most_, start_;
  int last_key_, first_, last_;
};

}  // namespace fusion_pass::cuda
