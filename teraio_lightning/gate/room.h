// Makes room for an allocation from what has already been chosen to leave, and otherwise asks Python.
//
// Note [Compaction]
// Offloading frees blocks all over the CUDA allocator's pool, so enough free bytes need not include a free
// block that is large enough. The allocator would then wait for the device and flush its cache. So the range
// that is cheapest to clear is cleared first. Its storages move to free blocks elsewhere, by copies on the
// compute stream that nothing waits for. memory/compaction.py decides for those that have nowhere to go.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "residency.h"

namespace teraio {

inline c10::CachingDeviceAllocator::DeviceStats cuda_stats() {
  return static_cast<c10::DeviceAllocator*>(c10::GetAllocator(c10::kCUDA))
      ->getDeviceStats(orders->device_index);
}

inline int64_t free_elsewhere = -1;  // in the large blocks of other pools, when the map was last drawn

// Positive if the allocator has free memory that the map lacks, and negative if the map is wrong.
inline int64_t unexplained_bytes() {
  auto stats = cuda_stats();
  size_t large = size_t(c10::CachingAllocator::StatType::LARGE_POOL);
  return stats.reserved_bytes[large].current - stats.active_bytes[large].current - free_elsewhere -
         pool.free_bytes();
}

inline bool fits(int64_t size) { return status->resident + size <= orders->limit; }

inline bool is_contiguous(int64_t size) {
  return !orders->compacting || size <= std::max(pool.largest_free(), kLargestSmallBlock);
}

// Frees dead storages, and then evicted ones, until `done`. False if that is not enough.
inline bool free_until(bool (*done)(int64_t), int64_t size, bool may_wait) {
  for (Sweep which : {kRecent, kLarge})
    if (done(size) || (registry.sweep(which), done(size))) return true;
  if (residency.is_drive_busy()) wake("poll");
  while (!done(size))
    if (!residency.free_one() && !residency.wait_for_download(may_wait)) return false;
  return true;
}

// Moves or evicts those storages, which lie between the two addresses.
inline void clear(int64_t start, int64_t stop, const Refs& entries) {
  std::vector<c10::Storage> inside,
      targets;  // the first are held, so that the allocator turns to other blocks
  auto allocate_outside = [&](int64_t size) {
    while (pool.largest_free() >= size) {
      int64_t address = address_of(inside.emplace_back(allocate(size)).unsafeGetStorageImpl());
      pool.take(address, size);
      if (address < stop && address + size > start) continue;
      c10::Storage found = inside.back();
      return inside.pop_back(), found;
    }
    return c10::Storage();
  };
  for (const Ref& entry : entries) {
    c10::Storage target = entry->state == kEvicting ? c10::Storage() : allocate_outside(entry->size);
    if (!target && entry->state != kEvicting && wake("substitute", entry.get(), {start, stop}))
      target = allocate_outside(entry->size);
    targets.push_back(target);
  }
  for (; !inside.empty(); inside.pop_back()) {
    int64_t address = address_of(inside.back().unsafeGetStorageImpl());
    pool.add_free(address, address + block_size(inside.back().nbytes()));
  }
  for (size_t at = 0; at < entries.size(); ++at) {
    Entry& entry = *entries[at];
    residency.wait(entry);
    c10::Storage alive = entry.lock(), target = std::move(targets[at]);
    if (!alive || entry.state != kResident) continue;
    if (target) link.copy_within(target.unsafeGetStorageImpl(), entry.impl());
    target ? residency.refill(entry, target.unsafeGetStorageImpl())
           : void(wake("evict_from_the_way", &entry));
  }
  for (const Ref& entry : entries) residency.wait(*entry), residency.free(*entry);
}

// Clears the cheapest range of `size` bytes, if that costs less than copying `most` bytes. False if it has
// not.
inline bool clear_the_cheapest(int64_t size, double most) {
  // Drawing the map is slow, and a few copies can do without a kernel's temporaries.
  int64_t more = unexplained_bytes();
  if (more < 0 || (more && (most == kNever || free_elsewhere < 0 || !thread.kernel_has_freed)))
    wake("map_the_pool");
  std::vector<Record*> records;
  int64_t stop = is_contiguous(size) ? 0 : pool.choose(block_size(size), most, records);
  Refs entries;
  for (Record* record : records) entries.push_back(static_cast<Entry*>(record)->ref());
  if (stop) link.stall([&] { clear(stop - block_size(size), stop, entries); }, kCompaction);
  return is_contiguous(size);
}

// Sees to it that the main stream's pool has `size` bytes in one piece, if it can: by a few copies, else by
// waiting for what is leaving anyway, and only then by evicting more. A caller that `can_wait` only copies.
inline bool make_contiguous(int64_t size, bool can_wait) {
  constexpr double kCheap = 8;  // bytes copied on the device, for each byte that is wanted
  do {
    if (free_until(is_contiguous, size, false) || clear_the_cheapest(size, size * kCheap)) return true;
  } while (!can_wait && residency.wait_for_download(true));
  return !can_wait && clear_the_cheapest(size, kNever);
}

inline bool is_check_due(int64_t size) { return status->ever_allocated + size > orders->check_at; }

enum Need { kPerhaps, kForAFetch, kForAKernel };  // which tells Python what to do if there is no room

// False if the allocation is not to be tried. If nothing more can leave, it is, and may exceed the budget.
inline bool make_room(int64_t size, Need need) {
  if (is_check_due(size)) wake("check_device", {}, size);
  if (!free_until(fits, size, true) && !wake("room", {}, {size, need})) return false;
  if (need == kForAFetch || link.is_on_main_stream()) make_contiguous(size, false);
  return true;
}

}  // namespace teraio
