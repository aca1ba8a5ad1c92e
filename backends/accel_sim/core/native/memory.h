// Device memory is host memory that is labelled with a card, counted and capped.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <torch/version.h>

#include <cstring>

#include "ledger.h"
#include "state.h"

namespace sim {

// Mirrored by Usage in library.py.
struct Usage {
  std::atomic<int64_t> allocated{0}, peak{0}, total{0};  // In bytes.
  std::atomic<int64_t> blocks{0}, peak_blocks{0}, allocations{0}, refusals{0};
  std::atomic<int64_t> withheld{0};  // The bytes that the process has promised not to use.
};
inline Usage usage[kMaxDevices];

class Block {
 public:
  Block(c10::Device device, size_t size) : usage_(usage[device.index()]), bytes_((size + 511) / 512 * 512) {
    const int64_t held = usage_.allocated, room = settings.memory - usage_.withheld;
    if (bytes_ < 0 || bytes_ > room - held) {
      ++usage_.refusals;
      enforce(limits::out_of_memory, c10::str(size, " bytes on ", device, ", with ", held, " of ", room, " in use"));
    }
    const int64_t now = usage_.allocated += bytes_;
    if (now > usage_.peak) usage_.peak = now;
    usage_.total += bytes_;
    if (++usage_.blocks > usage_.peak_blocks) usage_.peak_blocks = usage_.blocks.load();
    ++usage_.allocations;
  }
  ~Block() {
    usage_.allocated -= bytes_, --usage_.blocks;
    if (invented::rehearsing && host_) ledger::close(host_.data());
  }

  // Counts host memory against a card, and keeps its owner alive.
  static c10::DataPtr label(std::unique_ptr<Block> block, c10::Storage host, c10::Device device) {
    void* data = host.mutable_data();
    block->host_ = std::move(host);
    if (invented::rehearsing && data) ledger::open(data, device.index(), block->bytes_);
    return {data, block.release(), [](void* context) { delete static_cast<Block*>(context); }, device};
  }

 private:
  Usage& usage_;
  int64_t bytes_;
  c10::Storage host_;
};

inline c10::DataPtr adopt(c10::Storage host, c10::Device device) {
  auto block = std::make_unique<Block>(device, host.nbytes());
  return Block::label(std::move(block), std::move(host), device);
}

inline c10::DataPtr allocate_on(c10::Device device, size_t size) {
  auto block = std::make_unique<Block>(device, size);  // First, so that the cap fails before the host does.
  return Block::label(std::move(block), {c10::Storage::use_byte_size_t(), size, c10::GetCPUAllocator()}, device);
}

inline void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  if (size == storage.nbytes()) return;
  c10::DataPtr fresh = allocate_on(resolve(storage.device().index()), size);
  const size_t kept = std::min(size, storage.nbytes());
  const bool is_invented = invented::is(storage);
  if (kept && !(is_invented && kept >= invented::kMappedFrom)) std::memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
  if (is_invented) invented::mark(storage);
}

#if TORCH_VERSION_MINOR >= 9
using AllocatorBase = c10::DeviceAllocator;
#else
using AllocatorBase = c10::Allocator;
#endif

struct Allocator final : AllocatorBase {
  c10::DataPtr allocate(size_t size) override { return allocate_on(resolve(-1), size); }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }

#if TORCH_VERSION_MINOR >= 9
  bool initialized() override { return sim::initialized; }
  void emptyCache(c10::MempoolId_t) override {
    TORCH_CHECK(!settings.pools_memory, device_name(), " has no cache to empty.");
  }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex index) override { usage[resolve(index).index()].allocations = 0; }
  void resetPeakStats(c10::DeviceIndex index) override {
    Usage& card = usage[resolve(index).index()];
    card.peak = card.allocated.load();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const Usage& card = usage[resolve(index).index()];
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = card.allocated;
    stats.allocated_bytes[0].peak = card.peak;
    stats.reserved_bytes[0] = stats.active_bytes[0] = stats.allocated_bytes[0];
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) {  // Virtual from torch 2.10 on.
    TORCH_CHECK(!settings.pools_memory, "This device does not answer torch.accelerator's query. Use torch.",
                device_name(), ".mem_get_info().");
    return {settings.memory - usage[resolve(index).index()].allocated, settings.memory};
  }
#endif
};

// Singletons are leaked, because tensors may outlive this library's static destructors.
inline Allocator* allocator() {
  static auto* instance = new Allocator;
  return instance;
}

}  // namespace sim
