#pragma once

#include <memory>

#include "problem.h"

namespace fusion_pass::cpu {

// Uninitialised memory on a cache-line boundary, which only ever grows.
class Buffer {
 public:
  char* reserve(Index bytes) {
    if (bytes > size_) {
      data_.reset(new char[static_cast<std::size_t>(bytes) + kLine]);  // an aligned `new` is slow
      size_ = bytes;
    }
    return data_ ? data_.get() + -reinterpret_cast<std::uintptr_t>(data_.get()) % kLine : nullptr;
  }

 private:
  static constexpr std::size_t kLine = 64;
  std::unique_ptr<char[]> data_;
  Index size_ = 0;
};

}  // namespace fusion_pass::cpu
