// The current card, its streams and its events. Work runs at once, so these only record what the host has waited for.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "pinned.h"
#include "transfers.h"

namespace sim {

class Guard final : public c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  struct Event {
    Clock::time_point time;
    transfers::Progress progress;
  };
  static inline thread_local c10::StreamId streams_[kMaxDevices] = {};
  static inline std::atomic<c10::StreamId> streams_made_{0};

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kType, index(device)}, id);
  }
  static c10::DeviceIndex index(c10::Device device) {
    check_index(device.index());
    return device.has_index() ? device.index() : current_device;
  }
  static void begin_wait() {
    if (transfers::state.reports_waits) notify("synchronize");
    flush();
  }

 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return addressable_cards(); }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { current_device = index(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < deviceCount()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, index(device))};
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    const c10::DeviceIndex card = device.has_index() && device.index() < kMaxDevices ? device.index() : current_device;
    return c10::Stream(c10::Stream::UNSAFE, {kType, card}, streams_[card]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream(device, ++streams_made_); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    const c10::Stream previous = getStream(next.device());
    streams_[previous.device_index()] = next.id();
    return previous;
  }
  // A query always says that the work is done, so it is as good as a wait.
  bool queryStream(const c10::Stream& stream) const override {
    transfers::wait_for(transfers::progress_of(stream));
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    begin_wait();
    queryStream(stream);
  }
  void synchronizeDevice(const c10::DeviceIndex card) const override {
    begin_wait();
    transfers::wait_for_card(card < 0 ? current_device : card);
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {Clock::now(), transfers::progress_of(stream)};
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) transfers::order_after(stream, static_cast<Event*>(event)->progress);
  }
  bool queryEvent(void* event) const override {
    if (event) transfers::wait_for(static_cast<Event*>(event)->progress);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    begin_wait();
    queryEvent(event);
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace sim
