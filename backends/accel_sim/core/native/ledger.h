// During a rehearsal, what a card's memory was used for at its peak. rehearsal/memory.py names each block's role.
#pragma once

#include <array>
#include <mutex>
#include <unordered_map>

#include "invented.h"
#include "state.h"

namespace sim::ledger {

constexpr int kRoles = 6, kWeights = 1, kGathered = 5;
constexpr int64_t kWorthAsking = 1 << 14;  // A smaller block has role 0 until it is given another.

struct Entry {
  c10::DeviceIndex card;
  int64_t bytes, number;
  int role;
};

// This peak is not the allocator's, which a script may reset.
struct Card {
  int64_t held = 0, peak = 0, last_before_peak = 0;
  std::array<int64_t, kRoles> freed_since_peak{};  // Of the blocks that made up the peak.
};

struct State {
  std::mutex mutex;
  std::unordered_map<const void*, Entry> entries;
  std::array<Card, kMaxDevices> cards;
  int64_t opened = 0;
};
inline State& state = *new State;
inline thread_local int role_of_new_block = 0;
using Lock = std::lock_guard<std::mutex>;

inline void set_role(const void* data, int role) {
  Lock lock(state.mutex);
  const auto entry = state.entries.find(data);
  if (entry == state.entries.end()) return;
  // A gathered weight stands in its module for a while, and is a buffer all the same.
  if (role != kWeights || entry->second.role != kGathered) entry->second.role = role;
}

inline void open(const void* data, c10::DeviceIndex index, int64_t bytes) {
  int64_t new_peak = 0;
  {
    Lock lock(state.mutex);
    Card& card = state.cards[index];
    if (!state.entries.try_emplace(data, Entry{index, bytes, ++state.opened, 0}).second) return;
    if ((card.held += bytes) > card.peak) card = {card.held, new_peak = card.held, state.opened};
  }
  if (bytes < kWorthAsking) return;
  notify("allocated", std::to_string(new_peak));
  set_role(data, role_of_new_block);
}

inline void close(const void* data) {
  Lock lock(state.mutex);
  const auto node = state.entries.extract(data);
  if (!node) return;
  const Entry& entry = node.mapped();
  Card& card = state.cards[entry.card];
  card.held -= entry.bytes;
  if (entry.number <= card.last_before_peak) card.freed_since_peak[entry.role] += entry.bytes;
}

}  // namespace sim::ledger

extern "C" {
void sim_name_new_block(int role) { sim::ledger::role_of_new_block = role; }
void sim_set_role(const c10::TensorImpl* tensor, int role) {
  if (tensor->has_storage() && tensor->device_type() == sim::kType) sim::ledger::set_role(tensor->storage().data(), role);
}
int64_t sim_allocations() { return sim::ledger::state.opened; }

// Writes the bytes of each role, for the card with the highest peak.
void sim_split_peak(int64_t* bytes) {
  using namespace sim::ledger;
  Lock lock(state.mutex);
  const auto is_lower = [](const Card& one, const Card& other) { return one.peak < other.peak; };
  const auto card = std::max_element(state.cards.begin(), state.cards.end(), is_lower);
  std::copy(card->freed_since_peak.begin(), card->freed_since_peak.end(), bytes);
  for (const auto& [data, entry] : state.entries) {
    if (entry.card == card - state.cards.begin() && entry.number <= card->last_before_peak) bytes[entry.role] += entry.bytes;
  }
}
}
