// A node's input or output, seen as [batch, head, row, column].
#pragma once

#include <algorithm>
#include <vector>

#include "binding/attributes.h"
#include "binding/tensor.h"

namespace fusion_pass::binding {

enum Axis { kBatch, kHead, kRow, kColumn };

struct Operand {
  const char* name = "";
  const Spec* spec = nullptr;
  int term = 0;  // if it is a term's
  Tensor tensor;
  Index size[4] = {1, 1, 1, 1};
  View view;

  [[noreturn]] void fail(const std::string& problem) const {
    reject(std::string(name) + " " + tensor.shape_text() + " " + problem);
  }

  void require(Axis axis, Index wanted, bool may_broadcast) const {
    static const char* const nouns[] = {"batch entries", "heads", "rows", "columns"};
    if (size[axis] != wanted && !(may_broadcast && size[axis] == 1))
      fail("has " + std::to_string(size[axis]) + " " + nouns[axis] + " where " +
           std::to_string(wanted) + (may_broadcast && wanted != 1 ? " or 1" : "") + " would fit");
  }

  void lay_out(const Index (&stored)[4], const int (&position)[4]) {
    // An empty tensor is never read, and the product of its other sizes may overflow.
    Index step = std::count(stored, stored + 4, 0) ? 0 : bytes_of(view.type), strides[4];
    for (int i = 3; i >= 0; --i) {
      strides[i] = stored[i] == 1 ? 0 : step;
      step *= stored[i];
    }
    for (int axis = 0; axis < 4; ++axis) size[axis] = stored[position[axis]];
    view.data = tensor.data;
    view.batch_stride = strides[position[kBatch]];
    view.head_stride = strides[position[kHead]];
    view.row_stride = strides[position[kRow]];
    view.column_stride = strides[position[kColumn]];
  }
};

// Every input that is there and is no placeholder. Each one's view also goes into the call.
class Operands : public std::vector<Operand> {
 public:
  Operands(Host& host, const Attributes& attributes, Call& call);

  Operand* find(std::string_view name);
  Operand& required(std::string_view name);
};

// `size` is logical, and the output must have the type of `like`.
View allocate_output(Host& host, std::size_t index, const Layout& layout, const Index (&size)[4],
                     const Operand& like);

}  // namespace fusion_pass::binding
