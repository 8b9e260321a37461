// The borrower's core: what client/pytorch/dispatch/core.py calls, always with the GIL held.
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <pthread.h>
#include <torch/library.h>

#include "cache.h"
#include "shortcuts.h"

// These are the same in every Python, so a build needs none of its headers and serves all of its versions.
extern "C" {
PyObject* PyBytes_FromStringAndSize(const char*, ptrdiff_t);
int PyList_Append(PyObject*, PyObject*);
void Py_DecRef(PyObject*);
void PyErr_SetString(PyObject*, const char*);
extern PyObject* PyExc_RuntimeError;
}
PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace {

// Overriding a kernel warns.
struct Quiet : c10::WarningHandler {
  c10::WarningUtils::WarningHandlerGuard guard{this};
  void process(const c10::Warning&) override {}
};

torch::Library& library() {
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  return *aten;
}

template <class Make>
void put_in_front(const std::string& name, c10::DispatchKey key, Make make) {
  Quiet quiet;
  size_t dot = std::min(name.find('.'), name.size());
  auto overload = name.substr(std::min(dot + 1, name.size()));
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name.substr(0, dot)).c_str(), overload.c_str());
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(make(op.getComputedKernelForDispatchKey(key), op.schema()));
  library().impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
}

void append(PyObject* list, const char* data, size_t size, int64_t times) {
  PyObject* bytes = PyBytes_FromStringAndSize(data, size);
  while (bytes && times--) PyList_Append(list, bytes);
  Py_DecRef(bytes);
}

void shut_all_after_fork() {
  new (&state.lock) std::recursive_mutex;
  for (Lane*& lane : state.lanes)
    if (lane) lane->over = true, lane = nullptr;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void cache(const char* name, int varying, int family, int bumps) {
  put_in_front(name, c10::DispatchKey::PrivateUse1, [&](auto python, auto& schema) {
    return std::make_unique<Cached>(std::move(python), schema, Varying(varying), family, bumps);
  });
}

void shortcut(const char* name, int kind) {
  put_in_front(name, Shortcut::key_of(Shortcut::Kind(kind)),
               [&](auto python, auto&) { return std::make_unique<Shortcut>(std::move(python), Shortcut::Kind(kind)); });
}

void start() {
  Quiet quiet;
  auto key = c10::DispatchKey::PrivateUse1;  // the commonest views are spared the boxing of their arguments
  library().impl("as_strided", torch::dispatch(key, TORCH_FN(at::native::as_strided_tensorimpl)));
  library().impl("view", torch::dispatch(key, TORCH_FN(at::native::view)));
  library().impl("_reshape_alias", torch::dispatch(key, TORCH_FN(at::native::_reshape_alias)));
  c10::impl::registerDeviceGuard(c10::kPrivateUse1, new Guard);
  pthread_atfork([] { state.lock.lock(); }, [] { state.lock.unlock(); }, shut_all_after_fork);
}

void count_devices(int count) { state.one_device = count == 1; }

void pause_thread(int reason, int pausing) { paused = pausing ? paused | reason : paused & ~reason; }

Lane* open_lane(int device) {
  std::lock_guard locked(state.lock);
  auto* lane = new Lane{{}, c10::DeviceIndex(device)};
  if (device < DEVICES) state.lanes[device] = lane;
  return lane;
}

void close_lane(Lane* lane) {
  std::lock_guard locked(state.lock);
  if (state.lanes[lane->device] == lane) state.lanes[lane->device] = nullptr;
  for (int64_t slot = FIRST_SLOT; slot < state.next_slot; ++slot)
    if (owners[slot].lane == lane) neargpu_handles[slot] = GONE;
  *lane = Lane{lane->figures, lane->device, true};
  lane->versions = std::vector<uint32_t>(), lane->figures.waiting = false;
}

// Shut the gate, and add what has been written to a list with an item for each command. Return its bytes.
// Python cannot be interrupted in here, so Ctrl-C finds each command in one place or the other.
int take(Lane* lane, PyObject* commands) {
  std::lock_guard locked(state.lock);
  lane->credit = 0;
  if (lesson) ++lesson->entries;
  if (!lane->dead.empty()) lane->batch += "\x92\x02", lane->write_dead(), ++lane->commands;  // a Free
  int size = lane->batch.size();
  if (size) append(commands, lane->batch.data(), size, 1), append(commands, "", 0, lane->commands - 1);
  lane->batch.clear(), lane->commands = 0, lane->figures.waiting = !lane->dead.empty();
  return size;
}

void open_gate(Lane* lane, int credit, int space) {
  std::lock_guard locked(state.lock);
  lane->owner = std::this_thread::get_id(), lane->credit = credit, lane->space = std::max(space, 0);
}

void shut_gate(Lane* lane) {
  std::lock_guard locked(state.lock);
  lane->credit = 0;
}

void note_settings(Lane* lane, int sent) {
  std::lock_guard locked(state.lock);
  for (int family = 0; family < FAMILIES; ++family) lane->settings[family] = sent ? read_settings(family) : -1;
}

// Drop the plans that name a slot. A template that has just been `defined` there spoils no lesson.
void forget(Lane* lane, int slot, int defined) {
  std::lock_guard locked(state.lock);
  if (lesson) lesson->entries -= defined;
  if (lane->over) return;
  ++lane->versions[slot];
  if (auto keys = lane->keys_by_slot.extract(slot))
    for (auto& key : keys.mapped()) lane->plans.erase(key);
}

void offer(Lane* lane, const Terms* terms, const char* arguments, int size) {
  std::lock_guard locked(state.lock);
  if (!lesson || lane->over) return;
  lesson->lane = lane, lesson->terms = *terms, lesson->version = lane->versions[terms->slot];
  lesson->arguments.assign(arguments, size);
}

// A layout is its dtype, bytes and number of dimensions, and then its shape and its strides.
PyObject* new_tensor(Lane* lane, const int64_t* layout, int64_t handle, int64_t hidden) try {
  c10::IntArrayRef shape(layout + 3, layout[2]), strides(layout + 3 + layout[2], layout[2]);
  at::Tensor tensor;
  {
    std::lock_guard locked(state.lock);
    auto dtype = c10::scalarTypeToTypeMeta(c10::ScalarType(layout[0]));
    tensor = make_tensor(*lane, {dtype, c10::DimVector(shape), c10::DimVector(strides), layout[1]}, handle);
    owners[slot_of(tensor)].bytes += hidden, lane->figures.held += hidden;
  }
  if (lesson) lesson->made.push_back(slot_of(tensor));
  return THPVariable_Wrap(tensor);
} catch (const c10::Error& error) {
  return PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace()), nullptr;
}

void recount(int64_t slot, int64_t bytes) {
  std::lock_guard locked(state.lock);
  owners[slot].lane->figures.held += bytes - std::exchange(owners[slot].bytes, bytes);
}
}
#pragma GCC visibility pop
