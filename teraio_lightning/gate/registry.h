// The record of every storage that an operator has allocated on the session's device.
//
// Note [Deaths]
// PyTorch does not say when a storage dies, so records hold weak references, and `sweep` looks for
// expired ones. Between sweeps, `shared->resident` counts dead storages too. It is thus an upper bound,
// and whoever finds it too high sweeps before acting on it.
//
// Note [The pointer hook]
// From PyTorch 2.13 a storage can be armed with a function that runs before anyone gets a mutable
// pointer to it. That shows C++ extensions and other code that uses no operator. PyTorch disarms the
// storage once the function returns, so it is armed again when the thread next releases the lock.
// Storages are disarmed while an operator's own kernel uses them.
#pragma once

#include <c10/core/impl/COW.h>
#include <c10/util/flat_hash_map.h>

#include "layout.h"
#include "threads.h"

namespace teraio {

struct Entry : Record, c10::intrusive_ptr_target {
  explicit Entry(c10::weak_intrusive_ptr<c10::StorageImpl> weak) : Record{}, weak(std::move(weak)) {}
  c10::StorageImpl* impl() const { return weak._unsafe_get_target(); }

  c10::weak_intrusive_ptr<c10::StorageImpl> weak;  // also keeps the address from being used again
  bool in_python = false;                          // which must then be told of its death
  bool buried = false;
};
using Ref = c10::intrusive_ptr<Entry>;

inline void on_pointer(c10::StorageImpl* storage);

inline bool is_lazy_clone(c10::StorageImpl* storage) {  // which shares its memory, and uses the hook itself
  return c10::impl::cow::is_cow_data_ptr(storage->_mutable_data_ptr_no_checks());
}

template <class Storage>
constexpr bool has_hook = requires(Storage& storage) { storage.has_materializer(); };

template <class Storage>
void set_armed(Storage* storage, bool armed) {
  if constexpr (has_hook<Storage>) {
    if (armed && !storage->has_materializer()) storage->set_materializer(on_pointer);
    if (!armed && !is_lazy_clone(storage)) storage->clear_materializer();
  }
}

inline int64_t address_of(c10::StorageImpl* storage) {
  return reinterpret_cast<int64_t>(storage->_mutable_data_ptr_no_checks().get());
}

inline bool is_own_memory(c10::StorageImpl* storage) {  // and not an array's, a file's or another storage's
  return (storage->resizable() || shared->simulated) && !is_lazy_clone(storage);
}

class Registry {
 public:
  Entry* find(c10::StorageImpl* storage) const {
    auto found = entries_.find(storage);
    return found == entries_.end() ? nullptr : found->second;
  }

  Entry* track(c10::StorageImpl* storage) {
    auto entry = c10::make_intrusive<Entry>(c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    entry->storage = reinterpret_cast<int64_t>(storage), entry->slot = -1, entry->last_use = shared->clock;
    resize(*entry);
    arm(*entry);
    ++births_;
    return entries_[storage] = (entry->size >= shared->min_size ? large_ : small_).emplace_back(entry).get();
  }

  // Called after a kernel that used the storage, and may have resized or shared it.
  void refresh(Entry& entry) {
    if (int64_t(entry.impl()->nbytes()) != entry.size) resize(entry);
    if (entry.offloadable && is_lazy_clone(entry.impl())) entry.offloadable = false;
  }

  void arm(Entry& entry) {
    if ((entry.offloadable || entry.watched) && !entry.users && !entry.buried) set_armed(entry.impl(), true);
  }

  void bury(Entry& entry) {
    if (std::exchange(entry.buried, true)) return;
    entries_.erase(entry.impl());
    shared->live -= entry.size;
    if (entry.slot >= 0 && shared->bound && shared->bound[entry.slot] == &entry)
      shared->bound[entry.slot] = nullptr;
    entry.offloadable = false, entry.slot = -1;
    // In any other state the storage has a copy or a transfer, which Python must give up.
    if (entry.state == kResident) shared->resident -= entry.size, entry.state = kDead;
    if (entry.state == kDead) layout.vacate(entry, !entry.on_side_stream);
    if (entry.in_python) dead.push_back(Ref::reclaim_copy(&entry)), shared->deaths = dead.size();
  }

  // Small storages are many, and matter little to the budget, so most sweeps leave them out.
  void sweep(bool small_too) {
    for (auto* list : {&large_, &small_}) {
      if (list == &small_ && !small_too) break;
      std::erase_if(*list, [&](const Ref& entry) { return bury_if_dead(*entry), entry->buried; });
    }
    if (small_too) births_ = born_bytes_ = 0;
    shared->peak_demand = std::max(shared->peak_demand, shared->live);
  }

  // Often enough to keep dead records few and the peak about right, at a constant cost each.
  bool sweep_is_due() const { return births_ > 64 + entries_.size() / 4 || born_bytes_ > shared->limit / 64; }

  static void bury_if_dead(Record& record);

  template <class Visit>
  void for_each(Visit&& visit) const {
    for (auto* list : {&large_, &small_})
      for (const Ref& entry : *list)
        if (!entry->buried) visit(*entry);
  }

  std::vector<Ref> dead;  // that Python knows, and has not yet been told of

 private:
  void resize(Entry& entry) {
    int64_t size = entry.impl()->nbytes(), growth = size - entry.size;
    shared->resident += growth, shared->live += growth, shared->until_check -= growth, born_bytes_ += growth;
    layout.vacate(entry, !entry.on_side_stream);
    entry.size = size, entry.offloadable = size >= shared->min_size && is_own_memory(entry.impl());
    if (shared->compacting) layout.place(entry, address_of(entry.impl()), bury_if_dead);
  }

  ska::flat_hash_map<c10::StorageImpl*, Entry*> entries_;
  std::vector<Ref> large_, small_;
  size_t births_ = 0;  // since the last full sweep
  int64_t born_bytes_ = 0;
};

inline Registry& registry = *new Registry;

inline void Registry::bury_if_dead(Record& record) {
  auto& entry = static_cast<Entry&>(record);
  if (entry.weak.expired() && !entry.users) registry.bury(entry);
}

inline void rearm_disarmed() {
  for (; !thread.disarmed.empty(); thread.disarmed.pop_back())
    if (Entry* entry = registry.find(thread.disarmed.back())) registry.arm(*entry);
}

// Pins storages while code runs whose kernels the gate may not see: a custom autograd function, or an
// extension's operator. Whatever operators allocate meanwhile is pinned as well.
class Scope {
 public:
  static inline thread_local Scope* current = nullptr;

  void pin(Entry& entry) { ++entry.pins, pinned_.push_back(Ref::reclaim_copy(&entry)); }

  ~Scope() {
    Lock lock;
    for (const Ref& entry : pinned_) --entry->pins;
  }

 private:
  Assigned<Scope*> entered_{current, this};
  std::vector<Ref> pinned_;
};

}  // namespace teraio
