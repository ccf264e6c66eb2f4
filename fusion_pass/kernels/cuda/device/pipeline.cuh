// Hopper's barriers and its copy engine, and the rings of buffers that they make.
#pragma once

#include "cuda/device/common.cuh"

namespace fusion_pass::cuda {

INLINE bool is_elected() {
  Word elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected;
}

class Barrier {
 public:
  INLINE void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Without a branch, which would stop the compiler from keeping the counts in uniform registers.
  INLINE void arrive_for_warp(int lanes = 1) {
    __syncwarp();
    asm volatile(
        "{\n.reg .pred first;\nsetp.lt.u32 first, %1, %2;\n"
        "@first mbarrier.arrive.shared.b64 _, [%0];\n}" ::"r"(address()),
        "r"(lane()), "r"(lanes)
        : "memory");
  }

  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  INLINE void wait(Word parity) const {
    asm volatile(
        "{\n.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // It takes no longer to ask two barriers than one.
  INLINE void wait_with(Word parity, const Barrier& other, Word other_parity) const {
    asm volatile(
        "{\n.reg .pred done, too;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "mbarrier.try_wait.parity.shared.b64 too, [%2], %3;\n"
        "and.pred done, done, too;\n@!done bra again;\n}" ::"r"(address()),
        "r"(parity), "r"(other.address()), "r"(other_parity)
        : "memory");
  }

  INLINE Word address() const { return shared_address(this); }

 private:
  unsigned long long state_;
};

// Where a ring's buffer is, and in which of its barriers' phases.
template <int Stages>
struct Place {
  Word stage, parity;

  INLINE Place(Word count) : stage(count % Stages), parity(count / Stages % 2) {}

  // Cheaper than a division by 3.
  INLINE void advance(bool moves = true) {
    if ((stage += moves) == Stages) stage = 0, parity ^= 1;
  }
};

// Both ends count the buffers that have passed through.
template <int Stages>
struct Ring {
  Barrier full[Stages], empty[Stages];

  INLINE void initialise(int readers, int writers = 1) {
    UNROLL for (int i = 0; i < Stages; ++i)
      full[i].initialise(writers), empty[i].initialise(readers);
  }

  INLINE void await_filled(Place<Stages> at) const { full[at.stage].wait(at.parity); }
  INLINE void await_released(Place<Stages> at) const { empty[at.stage].wait(at.parity); }
  // A new barrier counts as having completed the phase before its first.
  INLINE void await_free(Word count) const { await_released(count + Stages); }
  // A reader is a thread, or a warp if only its products read the buffer.
  INLINE void release(Place<Stages> at) { empty[at.stage].arrive(); }
  INLINE void release_for_warp(Place<Stages> at, int lanes = 1) {
    empty[at.stage].arrive_for_warp(lanes);
  }
};

// A ring of tiles. Each is a run of panels, whose rows are 128 bytes with the 128-byte swizzle.
template <int Stages, int Rows, int Columns, int Offset>
struct TileRing : Ring<Stages> {
  static constexpr int kPanels = (Columns + kPanel - 1) / kPanel, kPanelBytes = Rows * 128;
  static constexpr int kTileBytes = kPanels * kPanelBytes, kEnd = Offset + Stages * kTileBytes;

  static INLINE const char* tile(Place<Stages> at) {
    return shared_memory + Offset + at.stage * kTileBytes;
  }

  // For a whole warp, which waits more cheaply than a lone lane. What lies outside the tensor
  // arrives as zeros.
  INLINE void load(Word count, const TensorMap& map, int batch, int head, int row) {
    this->await_free(count);
    if (is_elected()) copy(count, map, row, head, batch);
    __syncwarp();
  }

  static INLINE void prefetch(const TensorMap& map, int batch, int head, int row) {
    UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                   "r"(panel * kPanel), "r"(row), "r"(head), "r"(batch));
    }
  }

  // The same for rows that lie anywhere. row_at(r) is a row's number, or -1 for one of zeros.
  template <typename RowAt>
  INLINE void gather(Word count, const char* start, Index pitch, int columns, RowAt row_at) {
    this->await_free(count);
    _Pragma("unroll 4") for (int within = lane() / 8; within < Rows; within += 4) {
      const int row = row_at(within);
      const Word to = shared_address(tile(count)) + 128 * within + 16 * ((lane() ^ within) % 8);
      UNROLL for (int panel = 0; panel < kPanels; ++panel) {
        const int column = panel * kPanel + lane() % 8 * 8;
        asm volatile(
            "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + panel * kPanelBytes),
            "l"(start + max(row, 0) * pitch + 2 * column),
            "r"(row >= 0 && column < columns ? 16 : 0));
      }
    }
    asm volatile("cp.async.wait_all;\nfence.proxy.async.shared::cta;" ::: "memory");
    this->full[count % Stages].arrive_for_warp();
  }

 private:
  INLINE void copy(Word count, const TensorMap& map, int row, int head, int batch) {
    Barrier& full = this->full[count % Stages];
    full.arrive_expecting(kTileBytes);
    UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(tile(count)) +
                                                       panel * kPanelBytes),
          "l"(&map), "r"(panel * kPanel), "r"(row), "r"(head), "r"(batch), "r"(full.address())
          : "memory");
    }
  }
};

INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace fusion_pass::cuda
