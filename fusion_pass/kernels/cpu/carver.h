// Deals out aligned pieces of a buffer. Without a buffer it only adds up their sizes.
#pragma once

#include "cpu/vector.h"

namespace fusion_pass::cpu {
namespace {

class Carver {
 public:
  explicit Carver(char* base) : base_(base) {}

  template <typename T>
  T* take(Index count) {
    char* piece = base_ ? base_ + used_ : nullptr;
    used_ += round_up(count * Index{sizeof(T)}, 64);
    return reinterpret_cast<T*>(piece);
  }
  Index used() const { return used_; }

 private:
  char* base_;
  Index used_ = 0;
};

}  // namespace
}  // namespace fusion_pass::cpu
