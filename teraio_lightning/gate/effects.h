// Notes what the user's operators read and write, on any device. From that, intercept/checkpoints.py decides
// whether running a checkpointed function a second time could change anything.
#pragma once

#include "operands.h"

namespace teraio {

class Effects {
  using Storage = c10::StorageImpl*;

 public:
  struct Region {  // of one call of a checkpointed function
    ska::flat_hash_set<Storage> made, older;
    bool must_repeat = false;  // it has a collective, a generator of its own, or memory that others may write
  };
  static inline thread_local std::optional<Region> region;

  // An operator that is not `on_device` runs on the host beside a GPU, and the gate cannot tell whether a
  // kernel has called it. The script's own tensors are those that Python knows.
  void before(const Facts& facts, c10::ArrayRef<c10::IValue> arguments, bool on_device) {
    for (size_t at = 0; at < arguments.size() && (region || facts.written); ++at) {
      const c10::IValue& value = arguments[at];
      if (writes(facts, at)) for_each_storage(value, [&](Storage storage) { note_write(storage); });
      if (!region) continue;
      region->must_repeat |= facts.collective || value.isGenerator();
      if (on_device || (value.isTensor() && value.unsafeToTensorImpl()->pyobj_slot()->load_pyobj()))
        for_each_storage(value, note_use);
    }
  }

  static void after(c10::ArrayRef<c10::IValue> results) {
    for (const auto& result : results)
      for_each_storage(result,
                       [](Storage made) { region->older.count(made) || region->made.insert(made).second; });
  }

  void note_write(Storage storage) {
    std::lock_guard lock(mutex_);
    if (orders->notes_effects) written_at_[storage] = ++write_count;
  }

  void forget_writes() {
    std::lock_guard lock(mutex_);
    written_at_.clear();
  }

  bool is_written_since(const std::vector<Storage>& storages, int64_t since) {
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(storages, [&](Storage storage) {
      auto found = written_at_.find(storage);
      return found != written_at_.end() && found->second > since;
    });
  }

  std::atomic<int64_t> write_count = 0;

 private:
  static void note_use(Storage storage) {
    if (region->made.count(storage) || !region->older.insert(storage).second || is_own_memory(storage))
      return;
    Lock lock;
    Entry* entry = registry.find(storage);
    region->must_repeat |= !(entry && entry->offloadable);
  }

  std::mutex mutex_;  // and not the gate's lock, which work on the host must not wait for
  ska::flat_hash_map<Storage, int64_t> written_at_;
};

inline Effects& effects = *new Effects;

}  // namespace teraio
