// The record of every storage that an operator has allocated on the session's device.
//
// Note [Deaths]
// PyTorch does not say when a storage dies, so records hold weak references, and `sweep` looks for
// expired ones. Between sweeps, `status->resident` counts dead storages too. It is thus an upper bound,
// and whoever finds it too high sweeps before acting on it.
//
// Note [The pointer hook]
// From PyTorch 2.13 a storage can be armed with a function that runs before anyone gets a mutable
// pointer to it. That shows C++ extensions and other code that uses no operator. PyTorch disarms the
// storage once the function returns, so it is armed again when the thread next releases the lock.
// Storages are disarmed while an operator's own kernel uses them.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/impl/COW.h>
#include <c10/util/flat_hash_map.h>

#include <array>

#include "layout.h"
#include "threads.h"

namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // its header would double the time to build
}

namespace teraio {

struct Stamp;
struct Recipe;
struct Entry;
using Ref = c10::intrusive_ptr<Entry>;
using Refs = c10::SmallVector<Ref, 4>;
using Pieces = std::vector<std::pair<int64_t, int64_t>>;  // of the host tier: each one's offset and length

struct Entry : Record, c10::intrusive_ptr_target {
  explicit Entry(c10::weak_intrusive_ptr<c10::StorageImpl> weak) : Record{}, weak(std::move(weak)) {}
  c10::StorageImpl* impl() const { return weak._unsafe_get_target(); }
  c10::Storage lock() const { return c10::Storage(weak.lock()); }  // empty if the storage has died
  Ref ref() { return Ref::reclaim_copy(this); }
  bool is_with_the_drive() const { return in_transit && !arrival; }  // so Python owns its transfer

  c10::weak_intrusive_ptr<c10::StorageImpl> weak;  // also keeps the address from being used again
  Pieces host_copy;
  c10::Storage buffer;             // the memory that its transfer uses, which must outlast that
  c10::Storage mapping;            // on the CPU, of its copy on the drive, while it is being evicted
  std::shared_ptr<Stamp> arrival;  // the end of its copy to or from the host tier
  std::shared_ptr<Recipe> recipe;
  size_t result = 0;                       // which of that recipe's results it is
  Ref weight;                              // keeps `cast_of` valid
  bool in_python = false;                  // which must then be told of its death
  bool buried = false, is_doomed = false;  // it has died, and Python must first cancel its transfer
  bool lends_host_copy = false;  // to a tensor that outlives the session, so that room is never used again
};

inline void give_up(Entry& entry);  // all that a dead storage has outside the registry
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
  return (storage->resizable() || orders->simulated) && !is_lazy_clone(storage);
}

enum Sweep { kRecent, kLarge, kAll };

class Registry {
 public:
  Entry* find(c10::StorageImpl* storage) const {
    auto found = entries_.find(storage);
    return found == entries_.end() ? nullptr : found->second;
  }

  Entry* track(c10::StorageImpl* storage) {
    auto entry = c10::make_intrusive<Entry>(c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    entry->storage = reinterpret_cast<int64_t>(storage), entry->last_use = status->clock;
    entry->slot = -1, entry->due = kNever, ++births_;
    refresh(*entry);
    return entries_[storage] = (entry->size >= orders->min_size ? large_ : small_).emplace_back(entry).get();
  }

  // Called after a kernel that used the storage, and may have resized or shared it.
  void refresh(Entry& entry) {
    if (int64_t(entry.impl()->nbytes()) != entry.size) resize(entry);
    if (entry.offloadable && is_lazy_clone(entry.impl())) entry.offloadable = false;
    if (entry.offloadable) recent_[next_recent_++ % recent_.size()] = entry.ref();
    arm(entry);
  }

  void arm(Entry& entry) {
    if ((entry.offloadable || entry.relied_on) && !entry.users && !entry.buried)
      set_armed(entry.impl(), true);
  }

  void bury(Entry& entry) {
    if (std::exchange(entry.buried, true)) return;
    entries_.erase(entry.impl());
    give_up(entry);
    pool.vacate(entry, true);
    status->live -= entry.size, status->resident -= entry.state == kResident ? entry.size : 0;
    entry.offloadable = false, entry.state = kDead;
    if (entry.in_python) dead.push_back(entry.ref());
  }

  // Most storages die right after an operator has used them, so `kRecent` finds most deaths at little cost.
  // Small storages are many, and matter little to the budget, so only `kAll` looks at them.
  void sweep(Sweep which) {
    auto buries = [](const Ref& entry) { return bury_if_dead(*entry), entry->buried; };
    do {
      std::exchange(released, {});
      for (Ref& entry : recent_)
        if (entry && buries(entry)) entry.reset();
      if (which >= kLarge) std::erase_if(large_, buries);
      if (which == kAll) std::erase_if(small_, buries), births_ = 0;
    } while (!released.empty());
    if (which < kLarge) return;
    status->peak_demand = std::max(status->peak_demand, status->live), swept_at_ = status->ever_allocated;
  }

  // Sweeps often enough to keep dead records few and the peaks about right, at a constant cost for each
  // birth.
  void keep_up() {
    bool is_new_peak = status->resident > status->peak || status->live > status->peak_demand;
    if (births_ > 64 + entries_.size() / 4 || status->resident > orders->limit) {
      sweep(kAll);
    } else if (is_new_peak && status->ever_allocated - swept_at_ > orders->limit / 64) {
      sweep(kLarge);
    } else {
      return;
    }
    status->peak = std::max(status->peak, status->resident);
  }

  Refs list(bool small_too) const {
    Refs found;
    for (auto* entries : {&large_, &small_})
      for (const Ref& entry : *entries)
        if (!entry->buried && (small_too || entry->offloadable)) found.push_back(entry);
    return found;
  }

  Refs dead;  // that Python knows, and has not yet been told of
  // What dead storages have kept alive. Letting go of it may run any code, so that waits until between
  // sweeps.
  std::vector<std::shared_ptr<void>> released;

 private:
  void resize(Entry& entry) {
    int64_t size = entry.impl()->nbytes(), growth = size - entry.size;
    status->resident += growth, status->live += growth, status->ever_allocated += growth;
    pool.vacate(entry, true);
    entry.size = size, entry.offloadable = size >= orders->min_size && is_own_memory(entry.impl());
    pool.place(entry, address_of(entry.impl()));
  }

  ska::flat_hash_map<c10::StorageImpl*, Entry*> entries_;
  std::vector<Ref> large_, small_;
  std::array<Ref, 32> recent_;
  size_t next_recent_ = 0, births_ = 0;  // since the last sweep of all
  int64_t swept_at_ = 0;
};

inline Registry& registry = *new Registry;

inline void bury_if_dead(Record& record) {
  if (record.users) return;  // which is also true of a kernel's workspace, whose record is no `Entry`
  auto& entry = static_cast<Entry&>(record);
  if (!entry.weak.expired()) return;
  if (!entry.is_with_the_drive()) return registry.bury(entry);
  if (!std::exchange(entry.is_doomed, true)) registry.dead.push_back(entry.ref());
}

inline void rearm_disarmed() {
  for (; !thread.disarmed.empty(); thread.disarmed.pop_back())
    if (Entry* entry = registry.find(thread.disarmed.back())) registry.arm(*entry);
}

// Pins storages while code runs whose kernels the gate may not see: a custom autograd function, or an
// extension's operator. Whatever operators allocate meanwhile is pinned as well.
//
// A function may also run a whole model, as a reversible network's does. So once its results fill half of
// the memory, the oldest that are idle lose their pins. Without the pointer hook, nothing would show a later
// write to one of those, so only the results of a nested backward pass do.
class Scope {
 public:
  static inline thread_local Scope* current = nullptr;

  void pin(Entry& entry) { ++entry.pins, pinned_.push_back(entry.ref()); }

  void pin_result(Entry& entry) {
    if (!has_hook<c10::StorageImpl> && torch::autograd::get_current_graph_task_id() == task_)
      return pin(entry);
    ++entry.pins, results_.push_back(entry.ref());
    if ((bytes_ += entry.size) <= orders->limit / 2) return;
    bytes_ = 0;
    for (const Ref& result : results_) bytes_ += result->weak.expired() ? 0 : result->size;
    std::erase_if(results_, [&](const Ref& result) {
      bool yields = bytes_ > orders->limit / 2 && result->last_use < status->clock - kIdleOperators;
      if (!yields && !result->weak.expired()) return false;
      return bytes_ -= result->weak.expired() ? 0 : result->size, --result->pins, true;
    });
  }

  ~Scope() {
    Lock lock;
    for (auto* entries : {&pinned_, &results_})
      for (const Ref& entry : *entries) --entry->pins;
  }

 private:
  static constexpr int64_t kIdleOperators = 16;
  Assigned<Scope*> entered_{current, this};
  int task_ = torch::autograd::get_current_graph_task_id();
  std::vector<Ref> pinned_, results_;
  int64_t bytes_ = 0;  // of `results_`, some of which may have died
};

}  // namespace teraio
