// Every change of a storage's state, for planned and unplanned work alike. It decides on none of them.
// docs/architecture.md has the diagram. Memory is never freed before its copy is complete.
//
// The gate carries out copies to and from the host tier by itself. A transfer to or from a drive is Python's
// (memory/residency.py), which calls `finish` when it has succeeded.
//
// A storage that is away keeps its size, and points at a placeholder. On a GPU that is an address that
// faults. On the CPU it is its copy, so that a forked child can still read it.
#pragma once

#include "link.h"

namespace teraio {

// No machine maps these addresses, so a stray kernel faults instead of reading another tensor. Each range is
// not given out again for an exbibyte.
inline int64_t unmapped_address(int64_t size) {
  static uint64_t used = 0, span = uint64_t(1) << 60;
  return span + std::exchange(used, used + size / 4096 * 4096 + 4096) % span;
}

inline c10::Storage storage_at(int64_t address, int64_t size) {
  return {
      c10::Storage::use_byte_size_t(), size_t(size), {reinterpret_cast<void*>(address), session_device()}};
}

// Untracked memory of the main stream's. It starts `skew` bytes into its block; see `Record.skew`.
inline c10::Storage allocate(int64_t size, int64_t skew = 0) {
  c10::OptionalStreamGuard guard(link.main_stream());
  Assigned<Mode> muted(thread.mode, kMuted);
  c10::Allocator* allocator = c10::GetAllocator(session_device().type());
  c10::DataPtr block = allocator->allocate(size + skew);
  c10::DeleterFnPtr deleter = block.get_deleter();
  void* start = static_cast<char*>(block.get()) + skew;
  c10::DataPtr data(start, block.release_context(), deleter, block.device());
  return {c10::Storage::use_byte_size_t(), size_t(size), std::move(data), allocator, !skew};
}

class Residency {
 public:
  // False if the storage has no copy in the host tier, and that has no room for pieces of `longest` bytes.
  bool evict_to_host(Entry& entry, int64_t longest) {
    start_offloading();
    c10::Storage storage = entry.lock();
    if (!storage || entry.state != kResident) return false;
    if (entry.host_copy.empty()) {
      Pieces pieces = link.reserve(entry.size, longest);
      if (pieces.empty()) return false;
      entry.arrival = link.copy(address_of(entry.impl()), pieces, kDownload);
      for (auto [offset, length] : pieces) entry.host_end = std::max(entry.host_end, offset + length);
      entry.host_copy = pieces, entry.buffer = storage, entry.in_transit = true;
    }
    return begin_eviction(entry), true;
  }

  void evict_to_drive(Entry& entry) { begin_eviction(entry), entry.in_transit = true, ++with_the_drive_; }

  // Starts to read an evicted storage into that memory.
  void fetch(Entry& entry, c10::Storage memory, bool is_urgent) {
    c10::StorageImpl* buffer = memory.unsafeGetStorageImpl();
    if (!entry.host_copy.empty()) entry.arrival = link.copy(address_of(buffer), entry.host_copy, kUpload);
    entry.queued_at = entry.arrival ? uploads_ += entry.size : 0;
    entry.state = kFetching, entry.buffer = std::move(memory), entry.in_transit = true;
    status->resident += entry.size, status->ever_allocated += entry.size;
    pool.place(entry, address_of(buffer)), link.record_streams(entry, buffer);
    if (!entry.arrival)
      ++with_the_drive_, wake("read", &entry, {reinterpret_cast<int64_t>(buffer), is_urgent});
  }

  // Whatever the device is given from now on runs after the storage's transfer, if it has one.
  void wait(Entry& entry) {
    if (entry.is_with_the_drive()) return void(wake("wait", &entry));
    if (entry.arrival) await(entry), finish(entry);
  }

  void finish(Entry& entry) {
    if (entry.state == kFetching) exchange(entry, entry.buffer.unsafeGetStorageImpl(), kResident);
    end_transfer(entry);
  }

  // Calls off an eviction or a fetch. A copy to the host tier is completed, and stays valid.
  void cancel(Entry& entry) {
    if (entry.is_with_the_drive()) wake("cancel", &entry);
    if (entry.arrival) await(entry);
    if (entry.state == kEvicting) end_eviction(entry), entry.state = kResident;
    if (entry.state == kFetching)
      pool.vacate(entry, true), status->resident -= entry.size, entry.state = kEvicted;
    end_transfer(entry);
  }

  // Frees the storage's memory if it is being evicted and its copy is complete.
  bool free(Entry& entry) {
    if (entry.state != kEvicting || entry.in_transit) return false;
    c10::Storage alive = entry.lock(), placeholder = entry.mapping;
    if (!alive) return registry.bury(entry), true;
    if (orders->device_kind == kCpu && entry.host_end)
      placeholder = storage_at(orders->host_address + entry.host_copy[0].first, entry.size);
    end_eviction(entry), take_memory(entry, placeholder, kEvicted);
    return true;
  }

  // Of those that `free` would take, the one that is needed last.
  bool free_one() {
    Entry* best = nullptr;
    for (Entry* entry : evicting_)
      if (!entry->in_transit && (!best || entry->due > best->due)) best = entry;
    return best && free(*best);
  }

  // Waits for the copy to the host tier that will end first. False if there is none, or none for free.
  bool wait_for_download(bool may_stall) {
    auto first = std::ranges::find_if(evicting_, [](Entry* entry) { return bool(entry->arrival); });
    return first != evicting_.end() && (may_stall || link.is_carried(*(*first)->arrival)) &&
           (wait(**first), true);
  }

  bool is_drive_busy() const { return with_the_drive_; }

  // Frees a resident storage that can be made again.
  void drop(Entry& entry) {
    start_offloading();
    if (c10::Storage alive = entry.lock(); alive && entry.state == kResident)
      release_host_copy(entry), take_memory(entry, {}, kDropped);
  }

  // Makes a storage resident in that memory, which holds its contents, and forgets the memory's own record.
  void refill(Entry& entry, c10::StorageImpl* memory) {
    if (Entry* made = registry.find(memory)) set_armed(memory, false), registry.bury(*made);
    status->resident += entry.state == kResident ? 0 : entry.size;
    link.record_streams(entry, memory), pool.vacate(entry, true), pool.place(entry, address_of(memory));
    exchange(entry, memory, kResident);
  }

  // The storage is about to change, so its copies are of no more use.
  void outdate(Entry& entry) {
    release_host_copy(entry);
    if (entry.watched) wake("outdate", &entry);
  }

  void release_host_copy(Entry& entry) {
    if (!std::exchange(entry.lends_host_copy, false)) link.release(entry.host_copy);
    entry.host_copy.clear(), entry.host_end = 0;
  }

 private:
  static void start_offloading() {
    if (!orders->offloading) wake("start_offloading");
  }

  static void await(Entry& entry) {
    link.wait(entry.arrival), awaited_uploads = std::max(awaited_uploads, entry.queued_at);
  }

  void begin_eviction(Entry& entry) {
    entry.state = kEvicting, status->evicting += entry.size, evicting_.push_back(&entry);
  }

  void end_eviction(Entry& entry) {
    status->evicting -= entry.size, std::erase(evicting_, &entry), entry.mapping = {};
  }

  void end_transfer(Entry& entry) {
    with_the_drive_ -= entry.is_with_the_drive();
    entry.in_transit = false, entry.arrival = nullptr, entry.buffer = {};
  }

  static void take_memory(Entry& entry, c10::Storage placeholder, State state) {
    if (!placeholder) placeholder = storage_at(unmapped_address(entry.size), entry.size);
    link.record_streams(entry, entry.impl()), pool.vacate(entry, true), status->resident -= entry.size;
    exchange(entry, placeholder.unsafeGetStorageImpl(), state);
  }

  // Changes the state together with the memory, so that no exception can come between the two.
  static void exchange(Entry& entry, c10::StorageImpl* other, State state) {
    entry.state = state;
    c10::Storage alive = entry.lock();
    if (!alive) return;
    c10::StorageImpl* storage = entry.impl();
    std::swap(storage->_mutable_data_ptr_no_checks(), other->_mutable_data_ptr_no_checks());
    auto [allocator, resizable] = std::pair(storage->allocator(), storage->resizable());
    storage->set_allocator(other->allocator()), other->set_allocator(allocator);
    storage->set_resizable(other->resizable()), other->set_resizable(resizable);
    registry.arm(entry);
  }

  std::vector<Entry*> evicting_;              // in the order in which they began
  int64_t with_the_drive_ = 0, uploads_ = 0;  // the second counts bytes
};

inline Residency& residency = *new Residency;

}  // namespace teraio
