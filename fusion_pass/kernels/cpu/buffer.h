#pragma once

#include <memory>

#include "problem.h"

namespace fusion_pass::cpu {

// Uninitialised memory on a cache-line boundary, which only ever grows.
class Buffer {
 public:
  char* reserve(Index bytes) {
    if (bytes > size_) {
      data_.reset(new Line[static_cast<std::size_t>(bytes) / sizeof(Line) + 1]);
      size_ = bytes;
    }
    return reinterpret_cast<char*>(data_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> data_;
  Index size_ = 0;
};

}  // namespace fusion_pass::cpu
