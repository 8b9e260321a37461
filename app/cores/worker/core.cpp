// The worker's core: a loop over a batch's Call and Free commands, driven by worker/core_loop.py with the GIL held.
//
// A handle is either here or in Python's table. The loop stops at any command that needs Python, or a handle of its.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <unordered_map>

#include "calls.h"

namespace {

constexpr int64_t TEMPLATES = 4096;

struct Template {
  std::variant<Operation, Graph> what;
  int64_t needs;
  bool prepared;  // Python has something to do before each call
};

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Never destroyed, since a device may be gone before the process is.
auto& table = *new std::unordered_map<int64_t, Stored>;
auto& templates = *new std::vector<std::unique_ptr<Template>>(TEMPLATES);
std::exception_ptr failure;
std::string failed_in;

}  // namespace

// engines/pytorch/core.py has the same fields.
struct Progress {
  int64_t used, granted, peak;  // bytes, of the whole lease
  int64_t count, most;          // handles here
  int64_t start, end, left;     // where the command lies at which it stopped, and how many remain with that one
  int64_t failed;               // 1 if that command's operator has raised, 2 if its result was unexpected
} progress;

namespace {

void drop(int64_t handle) {
  if (auto entry = table.extract(handle)) progress.used -= entry.mapped().charged(), progress.count = table.size();
}

void put(int64_t handle, Stored stored) {
  progress.used += stored.charged();
  auto& entry = table[handle];
  progress.used -= entry.charged(), entry = std::move(stored), progress.count = table.size();
}

// Return false for what needs Python. If `resumed`, Python has freed its own handles, and prepared the call.
bool run_command(Reader& reader, bool resumed) {
  static std::vector<int64_t> handles, frees;
  static std::vector<Stored*> inputs;
  static std::vector<Value> numbers;
  auto free_all = [&] {
    if (!resumed && !std::all_of(frees.begin(), frees.end(), [](int64_t each) { return table.count(each); })) return false;
    return std::for_each(frees.begin(), frees.end(), drop), true;
  };
  int64_t fields = reader.array(), tag = fields ? reader.integer() : -1;
  if (tag == 2 && fields == 2) return reader.integers(frees), free_all();
  if (tag != 1 || fields < 5 || fields > 6) return false;
  int64_t slot = reader.integer();
  if (slot < 0 || slot >= TEMPLATES || !templates[slot] || (templates[slot]->prepared && !resumed)) return false;
  Template& chosen = *templates[slot];
  reader.integers(handles), read_numbers(reader, numbers);
  int64_t output = reader.integer();
  fields == 6 ? reader.integers(frees) : frees.clear();
  if (output > INT64_MAX / 2 || !free_all()) return false;
  if ((chosen.needs && chosen.needs > progress.granted - progress.used) || progress.count >= progress.most) return false;
  inputs.clear();
  for (int64_t handle : handles) {
    auto found = table.find(handle);
    if (found == table.end()) return false;
    inputs.push_back(&found->second);
  }
  std::vector<Stored> made;
  if (auto* operation = std::get_if<Operation>(&chosen.what)) {
    run_operation(*operation, {inputs, numbers}, made);
  } else {
    auto& graph = std::get<Graph>(chosen.what);
    try {
      graph.run(inputs, numbers, made, progress.used);
    } catch (const std::exception&) {
      failed_in = graph.running;
      throw;
    }
  }
  for (auto& each : made) put(output++, std::move(each));
  progress.peak = std::max(progress.peak, progress.used);
  return true;
}

// The first tensor has the handle's storage, and any others are what a token has saved.
int64_t give(int64_t handle, std::vector<at::Tensor> tensors) {
  Stored stored{tensors.at(0), int64_t(tensors[0].storage().nbytes())};
  for (size_t at = 1; at < tensors.size(); ++at) stored.saved.push_back({tensors[at], int64_t(tensors[at].storage().nbytes())});
  int64_t before = progress.used;
  return put(handle, std::move(stored)), progress.used - before;
}

std::tuple<std::vector<at::Tensor>, int64_t> take(int64_t handle) {
  auto entry = table.extract(handle);
  if (!entry) return {std::vector<at::Tensor>(), 0};
  progress.count = table.size();
  std::vector<at::Tensor> tensors{entry.mapped().view};
  for (auto& each : entry.mapped().saved) tensors.push_back(each.view);
  return {std::move(tensors), entry.mapped().charged()};
}

}  // namespace

// These pass tensors, dtypes and exceptions, which PyTorch's own bindings translate.
TORCH_LIBRARY(neargpu_worker, library) {
  auto anywhere = [](auto function) { return torch::dispatch(c10::DispatchKey::CompositeImplicitAutograd, function); };
  library.def("give(int handle, Tensor[] tensors) -> int", anywhere(give));
  library.def("take(int handle) -> (Tensor[], int)", anywhere(take));
  library.def("name_dtype(str name, ScalarType dtype) -> ()",
              anywhere([](std::string name, at::ScalarType dtype) { dtypes[name] = int64_t(dtype); }));
  library.def("use_device(Device place) -> ()", anywhere([](c10::Device device) { place = device; }));
  library.def("raise_failure() -> ()", anywhere([] { std::rethrow_exception(std::exchange(failure, nullptr)); }));
}

#pragma GCC visibility push(default)
extern "C" {

Progress* get_progress() { return &progress; }

// Put an encoded Define in a slot, or with no bytes empty it. Return whether the core can run it.
int define(int slot, const char* data, int size, int64_t needs, int prepared) try {
  require(slot >= 0 && slot < TEMPLATES);
  templates[slot].reset();
  if (!size) return false;
  Reader reader(data, size);
  Tree tree(reader);
  using What = decltype(Template::what);
  What what = tree[3].text == "graph.run" ? What(Graph(tree[4][0].text)) : What(Operation(tree));
  templates[slot].reset(new Template{std::move(what), needs, bool(prepared)});
  return true;
} catch (...) {
  return false;
}

// Return the bytes that it held.
int64_t free_handle(int64_t handle) {
  int64_t before = progress.used;
  return drop(handle), before - progress.used;
}

const char* failed_operation() { return failed_in.c_str(); }

// Run `left` commands from `start`, or the whole list if `left` is negative.
void run(const char* data, int size, int start, int left, int resumed) {
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto* first = reinterpret_cast<const uint8_t*>(data);
  Reader reader(data + start, size - start), next = reader;
  progress.failed = 0, failed_in.clear();
  try {
    if (left < 0) left = next.array(), reader = next;
    for (; left && run_command(next, resumed); resumed = false) --left, reader = next;
  } catch (Unusual) {
  } catch (const Unexpected&) {
    progress.failed = 2, failure = std::current_exception();
  } catch (...) {
    progress.failed = 1, failure = std::current_exception();
  }
  progress.left = left, progress.start = reader.at - first;
  if (left) reader.skip();
  progress.end = reader.at - first;
}
}
#pragma GCC visibility pop
