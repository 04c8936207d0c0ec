// Makes room inside malloc. The allocator tells the size of every result and workspace just when it is
// needed, so nothing has to be forecast. PyTorch's own CUDA allocator keeps the memory, and holds the cap.
//
// Note [Inside malloc]
// Any large allocation may evict, so code that holds a pointer across one needs a pin. The running kernel's
// operands have one. Nothing is recomputed here, since the caller may hold a library's lock, as cuFFT does.
#pragma once

#include <ATen/Context.h>

#include <forward_list>

#include "room.h"

namespace at {
TORCH_API bool in_parallel_region();
}

namespace teraio {

// cuDNN catches PyTorch's own out-of-memory error, and goes on with an algorithm that rounds otherwise.
struct NoRoom : std::runtime_error {
  NoRoom() : std::runtime_error("teraio has no room for this allocation") {}
};

// What the running kernel has allocated. It counts as resident until the kernel's results have records.
class Scratch {
 public:
  static inline thread_local Scratch* current = nullptr;
  int64_t taken = 0, peak = 0, small = 0;
  int64_t refused = 0;  // the size of a request that could not be served

  void add(int64_t address, int64_t size) {
    taken += size, status->resident += size, peak = std::max(peak, taken), in_use_ = bytes_in_use();
    if (orders->compacting) pool.place(blocks_.emplace_front(Record{.size = size, .users = 1}), address);
  }

  // Freeing is not intercepted, since PyTorch knows its own memory by the deleter. Its counter shows it.
  void note_frees() {
    int64_t freed = taken ? std::clamp<int64_t>(in_use_ - bytes_in_use(), 0, taken) : 0;
    taken -= freed, in_use_ -= freed, status->resident -= freed, thread.kernel_has_freed |= freed > 0;
  }

  void ignore_frees() { in_use_ = taken ? bytes_in_use() : 0; }  // those since then, which made room

  // `track_results` returns their size. If the kernel has kept more, as cuBLAS does, that stays off the map.
  template <class Track>
  void end(Track&& track_results) {
    int64_t left = std::exchange(taken, 0);
    thread.kernel_has_freed = false, status->resident -= left, left -= track_results();
    bool has_freed_all =
        left <= kLargestSmallBlock || left - (in_use_ - bytes_in_use()) <= kLargestSmallBlock;
    for (; !blocks_.empty(); blocks_.pop_front()) pool.vacate(blocks_.front(), has_freed_all);
  }

 private:
  static int64_t bytes_in_use() {
    return orders->device_kind == kCuda ? cuda_stats().allocated_bytes[0].current : status->allocated;
  }

  std::forward_list<Record> blocks_;
  int64_t in_use_ = 0;
};

// The CUDA allocator may refuse although the budget seemed to have room: for fragmentation, another pool, or
// another program on the card. Python then frees more each time. Returns nothing once that is of no use.
template <class Allocate>
auto persist(int64_t size, Allocate&& allocate) -> std::optional<decltype(allocate())> {
  for (int64_t attempt = 0;; ++attempt) {
    try {
      return allocate();
    } catch (const c10::OutOfMemoryError&) {
    }
    Lock lock;
    if (!wake("free_more", {}, {size, attempt})) return std::nullopt;
  }
}

inline void* start_of(const c10::DataPtr& memory) { return memory.get(); }
inline void* start_of(void* memory) { return memory; }

template <class Allocate>
auto allocate_with_room(int64_t size, DeviceKind kind, Allocate&& allocate) {
  if (!status->enabled || thread.mode == kMuted || kind != orders->device_kind || at::in_parallel_region() ||
      (kind == kCuda && c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice() != session_device()))
    return allocate();
  Scratch* scratch = thread.mode == kKernel ? Scratch::current : nullptr;
  // Small requests are many. While they fit, they take no lock, and count only once their kernel has
  // returned.
  bool is_large = size >= std::min(orders->min_size, kLargestSmallBlock + 1), may_try = true;
  int64_t wanted = is_large || !scratch ? size : std::min(scratch->small += size, kLargestSmallBlock);
  std::optional<Lock> lock;
  if (is_large || !fits(wanted)) lock.emplace();
  if (lock && scratch) scratch->note_frees();
  if (lock && status->enabled && (!fits(wanted) || !is_contiguous(size) || is_check_due(size))) {
    bool through_python = orders->recording || orders->troubled || orders->in_pool;
    may_try = through_python ? wake("make_room", {}, wanted) : make_room(wanted, kForAKernel);
    if (scratch) scratch->ignore_frees();
  }
  if (auto memory = may_try ? persist(size, allocate) : std::nullopt) {
    int64_t address = reinterpret_cast<int64_t>(start_of(*memory));
    if (is_large && scratch) scratch->add(address, size);
    // No record will cover this, so Python is soon to look at the device.
    if (is_large && !scratch) pool.take(address, size), status->ever_allocated = orders->check_at + 1;
    return std::move(*memory);
  }
  if (!lock) lock.emplace();
  if (!scratch) wake("give_up", {}, size);  // which throws
  scratch->refused = size;
  TORCH_CHECK_WITH(OutOfMemoryError, !at::globalContext().benchmarkCuDNN(),
                   "CUDA out of memory");  // any algorithm will do
  throw NoRoom();
}

// Decorates the CUDA allocator's three functions that allocate, by giving that object a copy of its table of
// virtual functions. A subclass would need CUDA's headers and fifty forwarding functions that change with
// each release. It would also miss the storages from before the session, which point at the original.
class CudaDecorator {
  struct Interface : c10::DeviceAllocator {  // how `CUDAAllocator` begins, which build.py checks
    virtual void* raw_alloc(size_t size) = 0;
    virtual void* raw_alloc_with_stream(size_t size, void* stream) = 0;
  };
  static constexpr size_t kHeader = 2, kMostFunctions = 96;  // the header has the type's identity
  static inline void **original_, *table_[kHeader + kMostFunctions];

  template <int kWhich, class Result, class Class, class... Rest>
  static void decorate(Result (Class::*function)(size_t, Rest...)) {
    static size_t slot;  // in the Itanium ABI, a pointer to a virtual function begins with its offset
    std::memcpy(&slot, &function, sizeof slot), slot /= sizeof(void*);
    table_[kHeader + slot] = reinterpret_cast<void*>(+[](void* self, size_t size, Rest... rest) -> Result {
      auto original = reinterpret_cast<Result (*)(void*, size_t, Rest...)>(original_[slot]);
      return allocate_with_room(size, kCuda, [&] { return original(self, size, rest...); });
    });
  }

 public:
  static void set_installed(bool installed) {
    if (!installed && !original_) return;
    void**& table = *reinterpret_cast<void***>(c10::GetAllocator(c10::kCUDA));
    if (installed && table != table_ + kHeader) {
      original_ = table, std::memcpy(table_, table - kHeader, sizeof table_);
      decorate<0>(&Interface::allocate), decorate<1>(&Interface::raw_alloc);
      decorate<2>(&Interface::raw_alloc_with_stream);
    }
    table = installed ? table_ + kHeader : original_;
  }
};

}  // namespace teraio
