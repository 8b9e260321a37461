// A lane is the core's part of one lease: its batch of commands, its plans, and the storages that it has made.
//
// One lock guards every lane. Letting go of a tensor can take Python's GIL, whose holder may be waiting for that lock
// to free a storage. So no argument is released, and no Python is called, while it is held.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "pack.h"

constexpr int OFFSET_BITS = 40;  // these as in dispatch/layout.py
constexpr int64_t FIRST_SLOT = 1 << 17, SLOTS = 1 << 23, GONE = 0;
constexpr int TEMPLATES = 4096, DEVICES = 128;
constexpr size_t FREES_AT_ONCE = 4096;
constexpr int FAMILIES = 5;  // of settings

extern "C" {
[[gnu::visibility("default")]] int64_t neargpu_handles[SLOTS];  // by slot. Python reads it too
}

// How a tensor lies in its storage.
struct Form {
  caffe2::TypeMeta dtype;
  c10::DimVector shape, strides;
  int64_t nbytes;
};

// One of the values that a kernel returns.
struct Returned {
  enum { CONSTANT, ARGUMENT, TENSOR, LIST } kind = CONSTANT;
  c10::IValue constant;
  size_t argument = 0;
  std::vector<Form> layouts;
};

// What Python says of a call that needs nothing of it next time. dispatch/core.py has the same fields.
struct Terms {
  int64_t slot, needs, moves, whole;
  double lowest, highest;  // a call with a number outside these is left to Python
};

struct Plan {
  Terms terms;
  int64_t tensors = 0;
  std::vector<Returned> returns;
};

// What Python reads and writes without a call. dispatch/core.py has the same fields.
struct Figures {
  int64_t held = 0, safe = 0;                     // bytes
  int64_t calls = 0, moves = 0, nanoseconds = 0;  // since the lane opened
  int64_t waiting = 0;                            // whether there is anything to take
};

struct Lane {
  Figures figures;  // first, so that it has the lane's address
  c10::DeviceIndex device;
  bool over = false;

  // The gate. Python shuts it whenever it enters the lease, and opens it for its own thread as it leaves.
  std::thread::id owner;
  int64_t credit = 0;  // calls
  size_t space = 0;    // bytes
  int64_t settings[FAMILIES] = {-1, -1, -1, -1, -1};  // as the lender has them

  std::string batch;
  int64_t commands = 0;
  std::vector<int64_t> dead;

  std::unordered_map<std::string, Plan> plans;
  std::unordered_map<int64_t, std::vector<std::string>> keys_by_slot;
  std::vector<uint32_t> versions = std::vector<uint32_t>(TEMPLATES);

  bool is_open() const { return credit > 0 && batch.size() < space && owner == std::this_thread::get_id(); }

  void write_dead() {
    size_t count = std::min(dead.size(), FREES_AT_ONCE);
    pack::array(batch, count);
    for (size_t at = dead.size() - count; at < dead.size(); ++at) pack::integer(batch, dead[at]);
    dead.resize(dead.size() - count);
  }
};

// Never destroyed, and neither is a lane: tensors die until the process ends.
struct State {
  std::recursive_mutex lock;
  Lane* lanes[DEVICES] = {};
  bool one_device = true;
  std::vector<int64_t> free_slots;
  int64_t next_slot = FIRST_SLOT;
  int64_t lowest_handle = 0;  // the core's handles are negative, so that it shares no counter with Python
};
inline State& state = *new State;

inline struct {
  Lane* lane;
  int64_t bytes;
} owners[SLOTS];

inline int64_t slot_of(const at::Tensor& tensor) {
  return reinterpret_cast<uint64_t>(tensor.storage().data()) >> OFFSET_BITS;
}

inline void release(void* context) {
  std::lock_guard locked(state.lock);
  auto slot = reinterpret_cast<int64_t>(context);
  Lane& lane = *owners[slot].lane;
  lane.figures.held -= owners[slot].bytes;
  if (!lane.over) lane.dead.push_back(neargpu_handles[slot]), lane.figures.waiting = true;
  state.free_slots.push_back(slot);
}

// The caller has the lock.
inline at::Tensor make_tensor(Lane& lane, const Form& layout, int64_t handle) {
  if (state.free_slots.empty()) {
    TORCH_CHECK(state.next_slot < SLOTS, "This program holds too many tensors on borrowed GPUs. Free some.");
    state.free_slots.push_back(state.next_slot++);
  }
  int64_t slot = state.free_slots.back();
  state.free_slots.pop_back();
  neargpu_handles[slot] = handle, owners[slot] = {&lane, layout.nbytes}, lane.figures.held += layout.nbytes;
  c10::DataPtr pointer(reinterpret_cast<void*>(slot << OFFSET_BITS), reinterpret_cast<void*>(slot), release,
                       c10::Device(c10::kPrivateUse1, lane.device));
  c10::Storage storage(c10::Storage::use_byte_size_t(), layout.nbytes, std::move(pointer));
  auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKey::PrivateUse1, layout.dtype);
  made.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(layout.shape), c10::IntArrayRef(layout.strides));
  return made;
}
