// The data that the gate and the Python runtime both read. Each field has one writer. shared.py declares
// the same structures for ctypes, field for field, and says what each field means.
#pragma once

#include <c10/core/Device.h>

namespace teraio {

enum State : int64_t { kResident, kEvicting, kEvicted, kFetching, kDropped, kDead };
enum DeviceKind : int64_t { kUndecided, kCpu, kCuda };
enum Casting : int64_t { kNoReuse, kLastBatch, kMoreBatches };
// The flags of a call. Python may add the last two.
constexpr int64_t kTraced = 1, kMatched = 2, kUntracked = 4, kScoped = 8, kToHost = 16, kAutocast = 32;
constexpr int64_t kAnswered = 64, kWantsCommit = 128;
constexpr int64_t kNever = int64_t(1) << 62;

struct Record {
  int64_t storage, size, address, state, slot, pins, users, last_use, version, due, host_end, cast_of;
  int64_t queued_at;
  bool offloadable, in_transit, relied_on;
  int64_t loans, skew;  // Python writes these, and those below
  bool watched, exposed, is_weight, on_side_stream;
};

struct Facts {
  const char* name;
  int64_t number, written;
  bool builtin, library, collective, shape_only, per_tensor, is_cast, copies, wakes, random, replayable;
};

inline bool writes(const Facts& facts, size_t argument) {
  return facts.written >> std::min<size_t>(argument, 63) & 1;
}

struct Orders {
  int64_t device_kind, device_index, simulated, min_size, slice_size, limit, plentiful, check_at, cache_limit;
  int64_t offloading, compacting, host_address, host_capacity, host_slab, host_ready;
  int64_t recording, troubled, in_pool, measuring, casting, unverified, notes_effects;
};

struct Status {
  int64_t enabled, resident, live, evicting, peak, peak_demand, ever_allocated, cached, allocated;
  int64_t clock, operators, launched, host_nanoseconds, cursor, position, base, now;
  int64_t host_read, host_written, recomputed, unplanned_fetches, unplanned_bytes;
};

// Python allocates both, and never frees them.
inline const Orders* orders;
inline Status* status;

inline c10::Device session_device() {
  return orders->device_kind == kCuda ? c10::Device(c10::kCUDA, orders->device_index) : c10::kCPU;
}

}  // namespace teraio
