// Pinned host memory. Each block has pages of its own, so that transfers.h can protect them.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <map>
#include <mutex>

#include "transfers.h"

namespace sim {

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& get() {
    static auto* instance = new PinnedAllocator;
    return *instance;
  }
  c10::DataPtr allocate(size_t size) override {
    enforce(limits::pin_memory);
    if (settings.pinning_takes_card || in_bad_fork || !settings.device_count) take_card();
    size = std::max<size_t>(size, 1);
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "The host cannot give ", size, " bytes of pinned memory.");
    std::lock_guard<std::mutex> lock(mutex_);
    sizes_[static_cast<const char*>(data)] = size;
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool owns(const void* data) {
    const auto* address = static_cast<const char*>(data);
    std::lock_guard<std::mutex> lock(mutex_);
    auto after = sizes_.upper_bound(address);
    return after != sizes_.begin() && (--after, transfers::Range(after->first, after->second).pages().overlaps({data, 1}));
  }

 private:
  static void release(void* data) {
    if (in_bad_fork) return;  // The fork may have caught another thread holding the lock.
    std::unique_lock<std::mutex> lock(get().mutex_);
    const size_t size = get().sizes_.extract(static_cast<const char*>(data)).mapped();
    lock.unlock();
    transfers::finish_if([&](const transfers::Copy& copy) { return copy.target.overlaps({data, size}); });
    munmap(data, size);
  }
  std::mutex mutex_;
  std::map<const char*, size_t> sizes_;
};

inline bool transfers::is_pinned(const void* address) { return PinnedAllocator::get().owns(address); }

}  // namespace sim
