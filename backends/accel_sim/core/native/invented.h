// During a rehearsal, which memory holds invented values. A card's memory is host memory, so one record serves both.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>

#include <mutex>
#include <unordered_map>

namespace sim::invented {

// From this size on a block has pages of its own, which cost nothing until they are written.
constexpr size_t kMappedFrom = 1 << 15;

struct Memory {
  size_t size;
  bool is_invented;
  int64_t written_at = 0;  // The count of all invented writes, as of this block's last.
};

struct State {
  std::mutex mutex;
  std::unordered_map<const void*, Memory> own;
  // Invented memory that others allocated, such as NumPy. Its address may be used again once the storage has gone.
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>> foreign;
  int64_t writes = 0;
};
inline State& state = *new State;
inline bool rehearsing = false;
using Lock = std::lock_guard<std::mutex>;

class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    void* data = size < kMappedFrom ? c10::alloc_cpu(size) : map(size);
    Lock lock(state.mutex);
    if (data) state.own[data] = {size, false};
    return {data, data, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

 private:
  static void* map(size_t size) {
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "The host cannot lend ", size, " bytes of addresses. Lift any `ulimit -v`.");
    madvise(data, size, MADV_NOHUGEPAGE);  // Or writing one element would cost 2 MiB.
    return data;
  }
  static void release(void* data) {
    if (!data) return;
    std::unique_lock<std::mutex> lock(state.mutex);
    const size_t size = state.own.extract(data).mapped().size;
    lock.unlock();
    size < kMappedFrom ? c10::free_cpu(data) : static_cast<void>(munmap(data, size));
  }
};

inline bool is(const c10::Storage& storage) {
  if (!rehearsing) return false;
  Lock lock(state.mutex);
  if (const auto own = state.own.find(storage.data()); own != state.own.end()) return own->second.is_invented;
  const auto foreign = state.foreign.find(storage.data());
  return foreign != state.foreign.end() && !foreign->second.expired();
}

// Nothing undoes this: memory that has held one invented value is never trusted again.
inline void mark(const c10::Storage& storage) {
  if (!storage.data()) return;
  Lock lock(state.mutex);
  if (const auto own = state.own.find(storage.data()); own != state.own.end()) {
    own->second.is_invented = true;
    own->second.written_at = ++state.writes;
  } else {
    state.foreign.insert_or_assign(storage.data(), storage.getWeakStorageImpl());
  }
}

inline int64_t written_at(const c10::Storage& storage) {
  Lock lock(state.mutex);
  const auto own = state.own.find(storage.data());
  return own == state.own.end() ? 0 : own->second.written_at;
}

// Gives the pages back to the system, after which they read as zeros. Returns whether they were ours to give.
inline bool drop_values(const c10::Storage& storage) {
  Lock lock(state.mutex);
  const auto own = state.own.find(storage.data());
  if (own == state.own.end() || own->second.size < kMappedFrom) return false;
  return madvise(storage.mutable_data(), own->second.size, MADV_DONTNEED) == 0;
}

inline void start() {
  c10::SetCPUAllocator(new HostAllocator, /*priority=*/255);
  const auto unlock = [] { state.mutex.unlock(); };
  pthread_atfork([] { state.mutex.lock(); }, unlock, unlock);  // A DataLoader forks.
  rehearsing = true;
}

}  // namespace sim::invented
