// Follows the table that Python has compiled from a plan (runtime/table.py). While each operator is the one
// that the table expects, the gate starts the plan's evictions, drops and fetches by itself.
// Times count operators since the plan was first followed: `now` is the step's `base` plus a position in it.
#pragma once

#include "casts.h"

namespace teraio {

// The rows of the table. runtime/table.py says what each column means.
struct Expected {
  int64_t number, first_slot, inputs, outputs, restores, growth, kept, first_eviction, evictions, link_bytes;
};
enum Destination : int64_t { kHostTier, kDrive, kNowhere };
struct Eviction {
  int64_t slot, destination, fetch_at, until;
};
struct Table {
  const Expected* expected;
  const int64_t* slots;
  const Eviction* evictions;
  int64_t* sizes;
  int64_t length, slot_count;
};

class Plan {
 public:
  // Null follows none. The slots start empty.
  void follow(const Table* table) {
    for (int64_t slot = 0; slot < std::ssize(bound_); ++slot) bind(slot, nullptr);
    table_ = table, bound_.assign(table ? table->slot_count : 0, nullptr), passed_ = status->position = -1;
    clear_schedule(), link.allow_copies(kNever);
  }

  void clear_schedule() { scheduled_.clear(), waiting_.clear(), postponed_.clear(); }

  // A storage is in at most one slot.
  void bind(int64_t slot, Entry* entry) {
    if (entry && entry->slot >= 0) bound_[entry->slot] = nullptr;
    if (Entry* previous = std::exchange(bound_[slot], entry)) previous->slot = -1;
    if (entry) entry->slot = slot;
  }

  Entry* in_slot(int64_t slot) const { return bound_[slot]; }
  bool is_followed() const { return table_; }
  const Expected* running() const {
    return table_ && status->position >= 0 ? &table_->expected[status->position] : nullptr;
  }

  // Moves the cursor past the operator, if that is the one that the table expects.
  bool match(int64_t number, const Refs& inputs) {
    if (status->cursor >= table_->length) return false;
    const Expected& expected = table_->expected[status->cursor];
    if (expected.number != number || expected.inputs != std::ssize(inputs)) return false;
    const int64_t* slot = table_->slots + expected.first_slot;
    for (const Ref& entry : inputs)
      if (entry->slot != *slot++) return false;
    status->position = status->cursor++, status->now = status->base + status->position;
    return true;
  }

  // Before the running operator: the recipes whose idle period ends here.
  void restore(const Expected& expected) {
    for (int64_t slot : c10::IntArrayRef(
             table_->slots + expected.first_slot + expected.inputs + expected.outputs, expected.restores))
      if (Entry* entry = bound_[slot]) recipes.keep(*entry->ref());
  }

  // Its evictions start only when the next operator arrives, since its caller may yet pin those storages.
  // An operator that Python had to search for may be another call of the same one, so its sizes do not count.
  void pass(int64_t position, const Refs& outputs, bool is_matched) {
    if (!table_ || position < 0 || position >= table_->length) return;
    const Expected& expected = table_->expected[passed_ = position];
    const int64_t* slot = table_->slots + expected.first_slot + expected.inputs;
    for (int64_t at = 0; at < std::min<int64_t>(expected.outputs, outputs.size()); ++at, ++slot) {
      bind(*slot, outputs[at].get());
      if (is_matched) table_->sizes[*slot] = std::max(table_->sizes[*slot], outputs[at]->size);
    }
  }

  void start_evictions() {
    if (int64_t position = std::exchange(passed_, -1); position >= 0) {
      const Expected& expected = table_->expected[position];
      link.allow_copies(expected.link_bytes);
      for (int64_t at = expected.first_eviction; at < expected.first_eviction + expected.evictions; ++at)
        evict(bound_[table_->evictions[at].slot], at, status->base);
    }
    if (!postponed_.empty() && status->now % 4 == 0)  // each look at a pin may wake Python
      for (auto& [entry, index, base] : std::exchange(postponed_, {})) evict(entry.get(), index, base);
  }

  // Starts that row of the table's evictions, for the step that began at `base`.
  void evict(Entry* entry, int64_t index, int64_t base) {
    auto [slot, destination, fetch_at, until] = table_->evictions[index];
    if (!entry || !entry->offloadable || entry->state != kResident) return;
    if (destination != kNowhere && base + (fetch_at > 0 ? fetch_at : until) <= status->now) return;
    Ref held = entry->ref();
    bool is_pinned = entry->pins || entry->users || is_lent(*entry);
    if (destination == kNowhere) {
      if (!is_pinned && entry->recipe) residency.drop(*entry);
    } else if (is_pinned) {
      postponed_.emplace_back(held, index, base);
    } else {
      schedule(*entry, base + fetch_at, fetch_at < 0 ? kNever : base + until);
      if (destination == kDrive || entry->exposed || !residency.evict_to_host(*entry, entry->size))
        wake("evict", entry, int64_t(destination == kHostTier));
    }
  }

  // The storage's fetch is to start at the time `issue`, since it is needed at the time `due`.
  void schedule(Entry& entry, int64_t issue, int64_t due) {
    if ((entry.due = due) < kNever) scheduled_.emplace(issue, std::pair(due, entry.ref()));
  }

  // Starts the fetches whose time has come, as far as they leave room for `reserved` bytes and for the
  // operator.
  void prefetch(int64_t reserved) {
    if (running()) reserved = std::max(reserved, running()->growth);
    for (; !scheduled_.empty() && scheduled_.begin()->first <= status->now;
         scheduled_.erase(scheduled_.begin()))
      waiting_.insert(scheduled_.begin()->second);
    while (!waiting_.empty()) {
      auto [due, entry] = *waiting_.begin();
      waiting_.erase(waiting_.begin());
      if (entry->due != due || entry->buried) continue;
      if (due >= status->now && !fetch(*entry, reserved))
        return void(waiting_.emplace_hint(waiting_.begin(), due, entry));
      if (due < status->now && (entry->state == kEvicting || entry->state == kEvicted))
        wake("reschedule", entry.get());
    }
  }

 private:
  // False if it has to wait for room. Finding that out is slow, so a GPU's host tries again only after a
  // while.
  bool fetch(Entry& entry, int64_t reserved) {
    if (entry.state == kEvicting) residency.cancel(entry);
    int64_t size = entry.size, lead = entry.due - status->now;
    if (entry.state == kEvicted && blocked_ == &entry && status->now < retry_at_ && lead > 0) {
      registry.sweep(kRecent);
      if (!fits(size + reserved) || !is_contiguous(size)) return false;
    }
    blocked_ = &entry, retry_at_ = status->now + (orders->device_kind == kCuda ? lead / 8 : 0);
    if (entry.state == kEvicted && is_check_due(size)) wake("check_device", {}, size);
    while (entry.state == kEvicted && !free_until(fits, size + reserved, true))
      if (!wake("room_for_prefetch", &entry, size + reserved)) return false;
    // Copies alone seldom clear a range for a large storage, and its read is too long to start when it is
    // due.
    bool can_wait = lead > 0 && size < orders->limit / 32;
    if (entry.state == kEvicted && !make_contiguous(size, can_wait) && lead > 0) return false;
    try {
      if (entry.state == kEvicted) residency.fetch(entry, allocate(size, entry.skew), false);
    } catch (const c10::OutOfMemoryError&) {  // it is fetched when it is used
    }
    return blocked_ = nullptr, true;
  }

  const Table* table_ = nullptr;
  std::vector<Entry*> bound_;  // the storage in each slot
  int64_t passed_ = -1;        // the position of an operator whose evictions are yet to start
  std::multimap<int64_t, std::pair<int64_t, Ref>>
      scheduled_;                        // fetches by their start, with when they are due
  std::multimap<int64_t, Ref> waiting_;  // those that lack room, by when they are due
  std::vector<std::tuple<Ref, int64_t, int64_t>> postponed_;  // the evictions of storages that were pinned
  const Entry* blocked_ = nullptr;
  int64_t retry_at_ = 0;
};

inline Plan& plan = *new Plan;

inline void give_up(Entry& entry) {
  residency.cancel(entry), residency.release_host_copy(entry), recipes.forget(entry), casts.forget(entry);
  if (entry.slot >= 0) plan.bind(entry.slot, nullptr);
}

}  // namespace teraio
