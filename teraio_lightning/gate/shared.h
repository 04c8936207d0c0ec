// The data that the gate and the Python runtime both read and write. shared.py declares the same
// structures for ctypes, field for field, and says what each field means.
#pragma once

#include <cstdint>

namespace teraio {

enum State : int64_t { kResident, kEvicting, kEvicted, kFetching, kDropped, kDead };
enum DeviceKind : int64_t { kUndecided, kCpu, kCuda };
enum Reason : int64_t { kFirstUse, kDescribe, kAnswer, kAcquire, kRefused, kCommit, kPointer };
// The flags of a call. Python receives them when it wakes, and may add the last three.
constexpr int64_t kTraced = 1, kMatched = 2, kUntracked = 4, kScoped = 8, kToHost = 16, kReplayed = 32;
constexpr int64_t kAutocast = 64, kAcquired = 128, kAnswered = 256, kWantsCommit = 512;

struct Record {
  int64_t storage, size, address, state, slot, pins, users, last_use, version;
  bool offloadable, watched, is_weight, on_side_stream, in_transit;
};

struct Facts {
  const char* name;
  int64_t number, written;
  bool builtin, library, shape_only, per_tensor, is_cast, copies, wakes;
};

struct Expected {
  int64_t number, first_slot, inputs, outputs, given, growth, workspace, wakes, evicts;
};

struct Shared {
  int64_t enabled, device_kind, device_index, main_stream, simulated, min_size, slice_size;
  int64_t limit, plentiful, resident, live, peak, peak_demand, until_check;
  int64_t clock, operators, launched, deaths;
  int64_t recording, troubled, casting, unverified, awaits_python, host_nanoseconds, replay_room;
  const Expected* expected;
  const int64_t* slots;
  Record** bound;
  int64_t length, cursor, position, base, now, wake_at, passed;
  int64_t compacting, largest_free, free_bytes;
  int64_t cache_limit, cached, allocated;
};

inline Shared* shared;  // Python allocates it, and never frees it

}  // namespace teraio
