// A CPU allocator that keeps freed blocks for the next tensor of their size, as CUDA's does.
// Under a budget, malloc must keep returning pages to the kernel, and faulting them in again takes
// longer than most operators do. Cached blocks count against the budget, and are the first to go.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <malloc.h>

#include <deque>
#include <mutex>

#include "allocation.h"

namespace teraio {

struct CpuCache final : c10::Allocator {
  static constexpr size_t kAlignment = 64, kPage = 4096;
  static inline std::mutex* mutex = new std::mutex;  // of its own: blocks are freed on any thread
  static inline auto* blocks = new std::deque<std::pair<size_t, void*>>;  // the oldest first

  c10::DataPtr allocate(size_t size) override {
    return allocate_with_room(size, kCpu, [&] { return allocate_now(size); });
  }

  static c10::DataPtr allocate_now(size_t size) {
    void* data = int64_t(size) >= orders->min_size ? take(size) : nullptr;
    TORCH_CHECK(data || !size || !posix_memalign(&data, kAlignment, size),
                "DefaultCPUAllocator: can't allocate memory: you tried to allocate ", size, " bytes.");
    __atomic_add_fetch(&status->allocated, malloc_usable_size(data), __ATOMIC_RELAXED);
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  static void* take(size_t size) {
    std::lock_guard lock(*mutex);
    for (auto at = blocks->end(); at != blocks->begin();) {
      auto [usable, data] = *--at;
      if (usable >= size && usable <= size + kPage) return blocks->erase(at), status->cached -= usable, data;
    }
    shrink(size);
    return nullptr;
  }

  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    int64_t usable = malloc_usable_size(data);
    __atomic_sub_fetch(&status->allocated, usable, __ATOMIC_RELAXED);
    if (!orders->cache_limit || usable < orders->min_size) return free(data);
    std::lock_guard lock(*mutex);
    blocks->emplace_back(usable, data), status->cached += usable;
    shrink(0);
  }

  static void shrink(int64_t incoming) {  // the caller holds the mutex
    while (!blocks->empty() && status->allocated + status->cached + incoming > orders->cache_limit)
      free(blocks->front().second), status->cached -= blocks->front().first, blocks->pop_front();
  }
};

}  // namespace teraio
