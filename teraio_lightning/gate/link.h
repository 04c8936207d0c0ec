// The host tier, and the copies between it and the device. backends/cuda.py explains the order of streams.
// On the CPU there are no streams, and a copy is complete when it returns.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>

#include <chrono>
#include <cstring>
#include <deque>

#include "registry.h"
#include "wake.h"

namespace teraio {

inline double host_seconds() {  // on the clock of Python's `perf_counter`
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A point of a stream's work, or on the CPU a moment.
struct Stamp {
  std::optional<c10::Event> event;
  double seconds = 0;
  int64_t written = kNever;  // at the end of a download that has been queued: `Status.host_written`
};

// The first three are also the order of the streams, which side streams follow. `kCompute` has the stalls.
enum Track { kUpload, kDownload, kCompute, kCompaction };

class Link {
 public:
  Link() { tier_.add_free(0, kNever); }

  void add_stream(int64_t id, int64_t handle) {
    streams_.push_back(c10::Stream::unpack3(id, orders->device_index, c10::kCUDA));
    handles_.push_back(reinterpret_cast<void*>(handle));
  }

  std::optional<c10::Stream> main_stream() const {
    return streams_.empty() ? std::nullopt : std::optional(streams_[kCompute]);
  }

  bool is_on_main_stream() const { return streams_.empty() || current_stream() == streams_[kCompute]; }

  // Whatever any compute stream is given from now on runs after all that any has been given so far.
  void join_streams() {
    for (size_t at = kCompute; at < streams_.size() && streams_.size() > kCompute + 1; ++at)
      wait_for_compute(streams_[at]);
  }

  // Once it is freed, this memory is not reused before every stream has done what it was given.
  void record_streams(const Record& record, c10::StorageImpl* memory) const {
    for (size_t at = kCompute; record.on_side_stream && at < streams_.size(); ++at)
      cuda()->recordDataPtrOnStream(memory->_mutable_data_ptr_no_checks(), streams_[at]);
  }

  // Room in the host tier, in pieces of up to `longest` bytes. Empty if there is not enough.
  Pieces reserve(int64_t size, int64_t longest) {
    Pieces pieces;
    for (int64_t start = 0; start < size; start += longest) {
      int64_t length = std::min(longest, size - start);
      int64_t offset = tier_.best_fit(whole_pages(length), orders->host_capacity);
      if (offset < 0) return release(pieces), Pieces();
      if (offset + length > orders->host_ready) wake("page_lock", {}, offset + length);
      tier_.take(offset, whole_pages(length)), pieces.emplace_back(offset, length);
    }
    return pieces;
  }

  void release(const Pieces& pieces) {
    for (auto [offset, length] : pieces) tier_.add_free(offset, offset + whole_pages(length));
  }

  int64_t end_of_copies() const { return tier_.start_of_last(); }

  // Starts after all work so far, and returns its end.
  std::shared_ptr<Stamp> copy(int64_t address, const Pieces& pieces, Track track) {
    Copy copy{address, pieces, std::make_shared<Stamp>()};
    if (credit_[track] <= 0 && streams_.size() == kCompute + 1) {
      copy.start = stamp(kCompute), held_[track].push_back(copy);
    } else {
      queue(copy, track);
    }
    return copy.end;
  }

  // Note [Pacing copies]
  // A stream's copies cannot be reordered, and the script's own wait behind all that are queued: its `item()`
  // behind downloads, and its next batch behind uploads. So under a plan, copies are queued only as fast as
  // the link carries them: each operator allows those bytes that its time is worth. One that is waited for
  // goes ahead of the others that are still held back.
  void allow_copies(int64_t bytes) {
    carried_ = bytes < kNever ? status->host_written + std::min<int64_t>(credit_[kDownload] + bytes, 0) : 0;
    for (Track track : {kUpload, kDownload}) {
      credit_[track] = std::min<int64_t>(credit_[track], 0) + bytes;
      for (auto& held = held_[track]; !held.empty() && credit_[track] > 0; held.pop_front())
        queue(held.front(), track);
    }
  }

  // Whether that download should be over when the device gets here, so that waiting for it costs nothing.
  bool is_carried(const Stamp& end) const { return end.written <= carried_; }

  // Within the device, on the main stream, and ahead of whatever any stream is given afterwards.
  void copy_within(c10::StorageImpl* target, c10::StorageImpl* source) {
    c10::OptionalStreamGuard guard(main_stream());
    queue(address_of(target), address_of(source), source->nbytes(), kCompute);
    join_streams();
  }

  // The compute streams wait, and the host goes on.
  void wait(const std::shared_ptr<Stamp>& end) {
    for (Track track : {kUpload, kDownload})
      if (auto held = std::ranges::find(held_[track], end, &Copy::end); held != held_[track].end())
        queue(*held, track), held_[track].erase(held), credit_[track] = 0;
    if (!end->event || end->event->query()) return;
    stall([&] {
      for (size_t at = kCompute; at < streams_.size(); ++at) end->event->block(streams_[at]);
    });
  }

  // Stalls are timed on the device, which may have work left while the host waits, or wait without the host.
  template <class Wait>
  void stall(Wait&& wait, Track track = kCompute) {
    RECORD_USER_SCOPE(track == kCompute ? "teraio: stall" : "teraio: compaction");
    auto first = orders->measuring ? stamp(kCompute) : nullptr;
    wait();
    if (first) spans_.push_back({track, 0, first, stamp(kCompute)});
  }

  // Waits for the main stream. Returns the track, size, start and end of each span that has ended by then.
  std::vector<double> take_spans() {
    std::vector<double> found;
    if (spans_.empty()) return found;
    auto here = stamp(kCompute);
    if (here->event) here->event->synchronize();
    auto seconds = [&, now = host_seconds()](const Stamp& stamp) {
      return stamp.event ? now - stamp.event->elapsedTime(*here->event) / 1000 : stamp.seconds;
    };
    std::erase_if(spans_, [&](const Span& span) {
      if (span.last->event && !span.last->event->query()) return false;
      found.insert(found.end(),
                   {1. * int(span.track), 1. * span.size, seconds(*span.first), seconds(*span.last)});
      return true;
    });
    return found;
  }

 private:
  static constexpr int64_t kPage = 4096;

  struct Copy {
    int64_t address;
    Pieces pieces;
    std::shared_ptr<Stamp> end, start;  // only one that is held back has a start
  };

  struct Span {
    Track track;
    int64_t size;
    std::shared_ptr<Stamp> first, last;
  };

  static int64_t whole_pages(int64_t size) { return (size + kPage - 1) / kPage * kPage; }
  static const c10::impl::DeviceGuardImplInterface* cuda() {
    return c10::impl::getDeviceGuardImpl(c10::kCUDA);
  }
  static c10::Stream current_stream() { return cuda()->getStream(session_device()); }

  std::shared_ptr<Stamp> stamp(Track track, std::shared_ptr<Stamp> made = std::make_shared<Stamp>()) const {
    if (streams_.empty()) return made->seconds = host_seconds(), made;
    made->event.emplace(c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT).record(streams_[track]);
    return made;
  }

  void wait_for_compute(c10::Stream waiting) {
    if (!fence_) fence_.emplace(c10::kCUDA);  // a wait refers to the recording before it, so one serves all
    for (size_t at = kCompute; at < streams_.size(); ++at)
      if (streams_[at] != waiting) fence_->record(streams_[at]), fence_->block(waiting);
  }

  void queue(const Copy& copy, Track track) {
    auto& [address, pieces, last, start] = copy;
    if (!streams_.empty()) start ? start->event->block(streams_[track]) : wait_for_compute(streams_[track]);
    RECORD_USER_SCOPE(track == kUpload ? "teraio: start host read" : "teraio: start host write");
    auto first = orders->measuring ? stamp(track) : nullptr;
    int64_t size = 0, slab = orders->host_slab;
    for (auto [offset, length] : pieces) {
      for (int64_t at = offset, part; at < offset + length; at += part, size += part) {
        part = std::min(slab - at % slab, offset + length - at);  // a copy cannot span two locked ranges
        int64_t on_device = address + size, on_host = orders->host_address + at;
        track == kUpload ? queue(on_device, on_host, part, track) : queue(on_host, on_device, part, track);
      }
    }
    (track == kUpload ? status->host_read : status->host_written) += size, credit_[track] -= size;
    if (track == kDownload) last->written = status->host_written;
    stamp(track, last);
    if (first) spans_.push_back({track, size, first, last});
  }

  // PyTorch has loaded CUDA's runtime library for the whole process, so the gate needs no CUDA to build.
  void queue(int64_t to, int64_t from, size_t size, Track track) const {
    if (streams_.empty())
      return void(std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size));
    static auto copy = reinterpret_cast<int (*)(int64_t, int64_t, size_t, int, void*)>(
        dlsym(RTLD_DEFAULT, "cudaMemcpyAsync"));
    int error = copy(to, from, size, /* cudaMemcpyKind */ track + 1, handles_[track]);
    TORCH_CHECK(!error, "CUDA error ", error, " while teraio was copying a tensor");
  }

  Layout tier_;
  std::vector<c10::Stream> streams_;
  std::vector<void*> handles_;
  std::optional<c10::Event> fence_;
  std::vector<Span> spans_;
  std::array<std::deque<Copy>, 2> held_;           // in each direction
  std::array<int64_t, 2> credit_{kNever, kNever};  // the bytes that may be queued before the next operator
  int64_t carried_ = 0;  // how much of `Status.host_written` the link has had time for
};

inline Link& link = *new Link;

}  // namespace teraio
