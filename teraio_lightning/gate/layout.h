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
constexpr double kSlowerDrive = 4;
// A storage that has no copy yet holds up compute until it is written, behind the downloads before it.
constexpr double kSlowerWrite = 4;
constexpr int64_t kMostWindowsTried = 16;

inline int64_t block_size(int64_t size) { return (size + 511) / 512 * 512; }

inline int64_t awaited_uploads;  // the latest `Record.queued_at` that compute has waited for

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
    std::vector<Range> row;        // the ranges in order
    std::vector<double> below{0};  // the least that clearing all before each of them costs
    std::vector<std::tuple<double, size_t, size_t>> windows;  // that bound, and the first and last range
    size_t low = 0;
    for (const auto& [start, range] : ranges_) {
      double cost = least_cost(range.record);
      if (!row.empty() && (row.back().stop != start || segments_.count(start))) low = row.size();
      row.push_back(range), below.push_back(below.back() + (std::isinf(cost) ? 0 : cost));
      if (std::isinf(cost)) low = row.size();
      while (low < row.size() && range.stop - row[low].stop >= size) ++low;
      if (low < row.size() && range.stop - row[low].start >= size && below.back() - below[low] < most)
        windows.emplace_back(below.back() - below[low], low, row.size() - 1);
    }
    std::ranges::sort(windows);
    const Blocks free(free_.begin(), free_.end());
    int64_t best = 0, tried = 0;
    for (auto [bound, first, last] : windows) {
      if (bound >= most || (best && tried++ >= kMostWindowsTried)) break;
      std::vector<Record*> records;  // the largest first
      for (size_t at = first; at <= last; ++at)
        if (row[at].record) records.push_back(row[at].record);
      std::ranges::sort(records, std::greater(), &Record::size);
      if (double cost = cost_of_clearing(row[last].stop - size, row[last].stop, records, free); cost < most)
        most = cost, best = row[last].stop, chosen = records;
    }
    return best;
  }

 private:
  using Blocks = std::vector<std::pair<int64_t, int64_t>>;  // as in `free_`

  static double cost(const Record& record, bool can_move) {
    // A stream keeps its order, so waiting for one upload means waiting for all before it.
    int64_t backlog = record.state == kFetching ? record.queued_at - awaited_uploads : 0;
    double per_byte = kTransferCost * (record.watched && !record.host_end ? kSlowerDrive : 1);
    double waiting = record.in_transit ? std::max(backlog, record.size) * per_byte : 0;
    if (record.state == kEvicting) return waiting;
    if (can_move) return waiting + record.size;
    if (!record.host_end && !record.watched) waiting += record.size * per_byte * kSlowerWrite;
    return record.last_use == status->clock ? INFINITY : waiting + record.size * per_byte;
  }

  double least_cost(const Record* record) const {
    if (!record) return 0;
    if (!record->offloadable || record->pins || record->loans || record->users || record->on_side_stream)
      return INFINITY;
    return cost(*record, record->size <= largest_free());
  }

  // Goes through the requests that clearing would make of the allocator, which serves each from the
  // smallest free block that fits.
  static double cost_of_clearing(int64_t start, int64_t stop, const std::vector<Record*>& records,
                                 Blocks free) {
    double total = 0;
    for (const Record* record : records) {
      int64_t size = block_size(record->size);
      bool moves = false;
      while (record->state != kEvicting && !moves) {
        auto block = std::ranges::lower_bound(free, std::pair(size, int64_t(0)));
        if (block == free.end()) break;
        moves = block->second >= stop || block->second + size <= start;
        *block = {block->first - size, block->second + size};
        std::rotate(std::lower_bound(free.begin(), block, *block), block, block + 1);
      }
      total += cost(*record, moves);
    }
    return total;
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
