// Streams that run as late as CUDA's rules allow, and memory that is spoiled as early.
//
// Work waits in its stream's queue until the host needs it, and then only what it depends on runs.
// `lock` guards everything. Queued work holds no Python object, so the lock never waits for the GIL.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

namespace simulated {

constexpr int DEVICES = 2;
constexpr int POISON = 0x7b;
constexpr uintptr_t FAR = uintptr_t(1) << 61;  // set in a device's addresses, so the host faults
constexpr auto LONGEST_STALL = std::chrono::seconds(10);

using Clock = std::chrono::steady_clock;
using Guard = std::lock_guard<std::recursive_mutex>;

// What the tests read and set. `Controls` in __init__.py has the same layout.
struct Controls {
  int64_t contexts = 0;  // a bit for each device that has been used
  int64_t is_stalled = 0;
  int64_t is_frozen = 0;  // polling makes no progress
  int64_t is_reachable = 0;  // the host may touch new device memory, as a CUDA-aware MPI does
  int64_t largest_on_device = INT64_MAX;
  int64_t largest_pinned = INT64_MAX;
  int64_t refuses_ipc = 0;
  int64_t copies_to_host = 0;
  int64_t copies_to_device = 0;
};

struct Stream;

// A place in a stream, which is what an event records.
struct Place {
  Stream* stream = nullptr;
  uint64_t count = 0;
  bool was_polled = false;
};

struct Step {
  std::function<void()> work;
  Place after;
  Clock::time_point stalls_until;
};

struct Stream {
  std::deque<Step> steps;
  uint64_t done = 0;

  Place end() { return {this, done + steps.size()}; }
  void add(std::function<void()> work) { steps.push_back({std::move(work), {}, {}}); }
};

struct Block {
  char* data;
  size_t size;
  Stream* home = nullptr;  // the stream that allocated it; none if it is pinned
  std::set<Stream*> users;  // by `record_stream`

  explicit Block(size_t size) : data(static_cast<char*>(std::malloc(size))), size(size) {}
  ~Block() { std::free(data); }
  void poison() { std::memset(data, POISON, size); }
};

// Never destroyed, since threads may still be here when the process ends.
inline auto& lock = *new std::recursive_mutex;
inline auto& streams = *new std::map<std::pair<int, int64_t>, Stream>;
inline auto& blocks = *new std::map<char*, std::shared_ptr<Block>>;
inline Controls controls;
inline thread_local int current_device = 0;
inline thread_local int64_t current_ids[DEVICES] = {};

inline Stream& stream_of(int device, int64_t id) {
  controls.contexts |= 1 << device;
  return streams[{device, id}];
}

inline Stream& current_stream(int device) { return stream_of(device, current_ids[device]); }

inline bool has_passed(const Place& place) {
  return !place.stream || place.stream->done >= place.count;
}

// Run what a place depends on. False if a stall is in the way.
inline bool reach(const Place& place) {
  while (!has_passed(place)) {
    Step& next = place.stream->steps.front();
    if ((controls.is_stalled && Clock::now() < next.stalls_until) || !reach(next.after))
      return false;
    auto work = std::move(next.work);
    place.stream->steps.pop_front();
    place.stream->done++;
    if (work) work();
  }
  return true;
}

// The caller must not hold the lock.
inline void await(const Place& place) {
  while (true) {
    {
      Guard guard(lock);
      if (reach(place)) return;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

inline char* on_host(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~FAR);
}

inline void* on_device(void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) | FAR);
}

inline std::shared_ptr<Block> block_at(const void* address) {
  Guard guard(lock);
  auto after = blocks.upper_bound(on_host(address));
  if (after == blocks.begin()) return nullptr;
  auto& block = std::prev(after)->second;
  return on_host(address) < block->data + block->size ? block : nullptr;
}

// A caching allocator hands out memory that earlier work on the same stream may still write.
inline char* allocate(size_t size, Stream* home) {
  auto block = std::make_shared<Block>(size);
  block->home = home;
  block->poison();
  if (home) home->add([weak = std::weak_ptr(block)] { if (auto it = weak.lock()) it->poison(); });
  blocks[block->data] = block;
  return block->data;
}

// And later work on that stream may get it at once, unless a recorded stream still needs it.
inline void release(void* address) {
  Guard guard(lock);
  auto block = blocks.extract(on_host(address)).mapped();
  if (!block->home) return;
  std::vector<Place> uses;
  for (Stream* user : block->users) uses.push_back(user->end());
  block->home->add([weak = std::weak_ptr(block), uses] {
    for (auto& use : uses)
      if (!has_passed(use)) return;
    if (auto it = weak.lock()) it->poison();
  });
}

}  // namespace simulated
