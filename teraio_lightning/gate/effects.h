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

  void before(const Facts& facts, c10::ArrayRef<c10::IValue> arguments) {
    if (!region && !facts.written) return;
    Lock lock;
    for (size_t at = 0; at < arguments.size(); ++at) {
      if (region) region->must_repeat |= facts.collective || arguments[at].isGenerator();
      for_each_storage(arguments[at], [&](Storage storage) {
        if (facts.writes(at)) note_write(storage);
        if (!region || region->made.count(storage) || !region->older.insert(storage).second) return;
        Entry* entry = is_own_memory(storage) ? nullptr : registry.find(storage);
        region->must_repeat |= !is_own_memory(storage) && !(entry && entry->offloadable);
      });
    }
  }

  static void after(c10::ArrayRef<c10::IValue> results) {
    for (const auto& result : results)
      for_each_storage(result,
                       [](Storage made) { region->older.count(made) || region->made.insert(made).second; });
  }

  void note_write(Storage storage) { orders->notes_effects && (written_at_[storage] = ++writes); }
  void forget_writes() { written_at_.clear(); }

  bool is_written_since(const std::vector<Storage>& storages, int64_t since) const {
    return std::ranges::any_of(storages, [&](Storage storage) {
      auto found = written_at_.find(storage);
      return found != written_at_.end() && found->second > since;
    });
  }

  std::atomic<int64_t> writes = 0;

 private:
  ska::flat_hash_map<Storage, int64_t> written_at_;
};

inline Effects& effects = *new Effects;

}  // namespace teraio
