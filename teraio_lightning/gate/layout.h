// A map of a range of memory, and the search for the part of it that is cheapest to clear. One map shows the
// CUDA allocator's pool of large blocks, for the compaction in room.h. Another shows the host tier.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "shared.h"

namespace teraio {

constexpr int64_t kLargestSmallBlock = 1 << 20;  // the allocator keeps these in another pool
constexpr double kTransferCost = 30;  // of a byte that is waited for on the link, against a copied one
constexpr size_t kMostWindowsTried = 16;

inline int64_t block_size(int64_t size) { return (size + 511) / 512 * 512; }

inline int64_t awaited_uploads;  // on `Status.host_read`

inline void bury_if_dead(Record& record);

// Addresses that are not on the map hold something unknown, which cannot move.
class Layout {
 public:
  struct Range {
    int64_t start, stop;
    Record* record;  // null if the range is free
  };

  int64_t free_bytes() const { return free_bytes_; }
  int64_t largest_free() const { return free_.empty() ? 0 : free_.rbegin()->first; }
  int64_t start_of_last() const { return ranges_.rbegin()->first; }

  // The start of the smallest free range that has `size` bytes below the address `limit`, or -1.
  int64_t best_fit(int64_t size, int64_t limit) const {
    for (auto at = free_.lower_bound({size, 0}); at != free_.end(); ++at)
      if (at->second + size <= limit) return at->second;
    return -1;
  }

  void add_segment(int64_t start, int64_t stop) { segments_[start] = stop; }

  void add_free(int64_t start, int64_t stop) {
    auto above = ranges_.lower_bound(start);
    if (above != ranges_.begin() && !segments_.count(start)) {
      Range below = std::prev(above)->second;
      if (below.stop == start && !below.record) remove(below), start = below.start;
    }
    if (above != ranges_.end() && !segments_.count(stop)) {
      Range next = above->second;
      if (next.start == stop && !next.record) remove(next), stop = next.stop;
    }
    add({start, stop, nullptr});
  }

  // The allocator has handed out this block. Records that the map has there must have lost their memory.
  // If they died, or a running kernel gave it up, the rest of that memory is free as well.
  void take(int64_t start, int64_t size) {
    int64_t stop = start + block_size(size);
    while (auto* found = last_within(start, stop)) {
      Range range = *found;
      if (range.record) bury_if_dead(*range.record), vacate(*range.record, range.record->users);
      if (range.record) continue;
      remove(range);
      if (range.start < start) add({range.start, start, nullptr});
      if (range.stop > stop) add({stop, range.stop, nullptr});
      if (range.start <= start) break;
    }
  }

  void place(Record& record, int64_t address) {
    vacate(record, false);
    if (record.size <= kLargestSmallBlock) return;
    // Most results take the place that `Scratch` has held for them.
    if (auto held = ranges_.find(address); held != ranges_.end() && held->second.record &&
                                           held->second.record->users &&
                                           held->second.record->size == record.size) {
      std::exchange(held->second.record, &record)->address = 0, record.address = address;
      return;
    }
    auto segment = segments_.upper_bound(address);
    if (segment == segments_.begin() || std::prev(segment)->second <= address) return;
    take(address, record.size);
    add({record.address = address, address + block_size(record.size), &record});
  }

  void vacate(Record& record, bool reusable) {
    if (!record.address) return;
    auto found = ranges_.find(std::exchange(record.address, 0));
    if (found == ranges_.end() || found->second.record != &record) return;
    Range range = found->second;
    remove(range);
    // The allocator holds a freed block back for the side streams that it was recorded on.
    if (reusable && !record.on_side_stream) add_free(range.start, range.stop);
  }

  // Returns where the range of `size` bytes that is cheapest to clear stops, and who is in it. That is 0 if
  // there is none, or if it would cost more than copying `most` bytes.
  // Surplus space is left at its low end, where the allocator places the blocks that move.
  int64_t choose(int64_t size, double most, std::vector<Record*>& chosen) const {
    std::vector<std::pair<double, int64_t>> windows;  // a lower bound on the cost, and the stop
    auto low = ranges_.begin();
    double bound = 0;
    for (auto high = low; high != ranges_.end(); ++high) {
      const Range& range = high->second;
      if (low != high && (std::prev(high)->second.stop != range.start || segments_.count(range.start)))
        low = high, bound = 0;
      if (std::isinf(least_cost(range))) {
        low = std::next(high), bound = 0;
        continue;
      }
      for (bound += least_cost(range); range.stop - low->second.stop >= size; ++low)
        bound -= least_cost(low->second);
      if (range.stop - low->first >= size) windows.emplace_back(bound, range.stop);
    }
    auto tried = windows.begin() + std::min(windows.size(), kMostWindowsTried);
    std::partial_sort(windows.begin(), tried, windows.end());
    double least = most;
    int64_t best = 0;
    for (auto at = windows.begin(); at != windows.end() && at->first < least; ++at) {
      if (at >= tried && best) break;
      auto records = records_in(at->second - size, at->second);
      if (double cost = cost_of_clearing(at->second - size, at->second, records); cost < least)
        least = cost, best = at->second, chosen = records;
    }
    return best;
  }

 private:
  static double cost(const Record& record, bool can_move) {
    // A stream keeps its order, so waiting for one upload means waiting for all before it.
    int64_t backlog = record.state == kFetching ? record.queued_at - awaited_uploads : 0;
    double waiting = record.in_transit ? std::max(backlog, record.size) * kTransferCost : 0;
    if (record.state == kEvicting) return waiting;
    if (can_move) return waiting + record.size;
    return record.last_use == status->clock ? INFINITY : waiting + record.size * kTransferCost;
  }

  double least_cost(const Range& range) const {
    const Record* record = range.record;
    if (!record) return 0;
    if (!record->offloadable || record->pins || record->loans || record->users || record->on_side_stream)
      return INFINITY;
    return cost(*record, record->size <= largest_free());
  }

  // Goes through the requests that clearing would make of the allocator, which serves each from the
  // smallest free block that fits.
  double cost_of_clearing(int64_t start, int64_t stop, const std::vector<Record*>& records) const {
    auto free = free_;
    double total = 0;
    for (const Record* record : records) {
      int64_t size = block_size(record->size);
      bool moves = false;
      while (record->state != kEvicting && !moves) {
        auto block = free.lower_bound({size, 0});
        if (block == free.end()) break;
        auto [length, address] = free.extract(block).value();
        free.emplace(length - size, address + size);
        moves = address >= stop || address + size <= start;
      }
      total += cost(*record, moves);
    }
    return total;
  }

  std::vector<Record*> records_in(int64_t start, int64_t stop) const {  // the largest first
    std::vector<Record*> records;
    for (auto at = std::prev(ranges_.upper_bound(start)); at != ranges_.end() && at->first < stop; ++at)
      if (at->second.record) records.push_back(at->second.record);
    std::stable_sort(records.begin(), records.end(), [](auto* a, auto* b) { return a->size > b->size; });
    return records;
  }

  const Range* last_within(int64_t start, int64_t stop) const {
    auto above = ranges_.lower_bound(stop);
    return above != ranges_.begin() && (--above)->second.stop > start ? &above->second : nullptr;
  }

  void add(Range range) {
    ranges_[range.start] = range;
    int64_t size = range.stop - range.start;
    if (!range.record) free_.emplace(size, range.start), free_bytes_ += size;
  }

  void remove(Range range) {
    ranges_.erase(range.start);
    int64_t size = range.stop - range.start;
    if (!range.record) free_.erase({size, range.start}), free_bytes_ -= size;
  }

  int64_t free_bytes_ = 0;
  std::map<int64_t, int64_t> segments_;  // start to stop; no block spans two of them
  std::map<int64_t, Range> ranges_;
  std::set<std::pair<int64_t, int64_t>> free_;  // size and start, in the allocator's order of preference
};

inline Layout& pool = *new Layout;

}  // namespace teraio
