// Gets storages ready for whoever is about to use them: an operator, a guard, or the runtime itself.
#pragma once

#include "plan.h"

namespace teraio {

// Starts to fetch a storage that is needed now. False if the allocator has no memory for it.
inline bool fetch_now(Entry& entry) {
  if (!plan.is_followed() || entry.due != status->now)
    ++status->unplanned_fetches, status->unplanned_bytes += entry.size;
  entry.due = kNever;
  make_room(entry.size, kForAFetch);
  auto memory = persist(entry.size, [&] { return allocate(entry.size, entry.skew); });
  if (memory && entry.state == kEvicted) residency.fetch(entry, *std::exchange(memory, c10::Storage()), true);
  return bool(memory);
}

// The storages then stay until the clock moves on. There is room for `growth` more bytes, if that can be had.
inline void make_resident(const Refs& entries, int64_t growth = 0) {
  // If the clock moves on meanwhile, a recipe or another thread may have evicted some.
  for (int64_t now = -1, refusals = 0; now != status->clock;) {
    now = ++status->clock;
    for (const Ref& entry : entries) entry->last_use = now;
    for (const Ref& entry : entries) {
      if (entry->state == kDropped) recipes.restore(*entry);
      if (entry->state == kEvicting) residency.cancel(*entry);
    }
    for (const Ref& entry : entries)
      if (now == status->clock && entry->state == kEvicted && !fetch_now(*entry))
        wake(refusals++ ? "give_up" : "repack", {}, entry->size);
    if (now == status->clock && growth) make_room(growth, kPerhaps);
    c10::SmallVector<Record*> reading;
    for (const Ref& entry : entries) {
      if (entry->state == kFetching && entry->arrival) residency.wait(*entry);
      // One that is still evicted had a read that has failed in the meantime.
      if (entry->state == kFetching || entry->state == kEvicted) reading.push_back(entry.get());
    }
    if (now == status->clock && !reading.empty()) wake("await_reads", reading);
  }
}

// `exposes` says that the writes are only possible ones, so Python decides whether the copies are outdated.
inline void acquire(const Refs& inputs, const Refs& written, int64_t flags, bool exposes) {
  const Expected* expected = flags & kTraced ? plan.running() : nullptr;
  int64_t growth = expected ? expected->growth : 0;
  if (flags & kTraced) plan.start_evictions();
  if (expected) plan.restore(*expected);
  for (const Ref& entry : written) recipes.before_write(*entry);
  // Inside malloc the operands can no longer move out of the way, which matters if the results are large.
  make_resident(inputs, flags & kMatched && growth > orders->limit / 16 ? growth : 0);
  for (const Ref& entry : written) {
    ++entry->version;
    if (!exposes) residency.outdate(*entry);
  }
  if (flags & kTraced) plan.prefetch(0);
}

}  // namespace teraio
