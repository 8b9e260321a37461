// The kernel that stands in front of a Python kernel.
//
// At a new signature Python forwards the call, in a *lesson*. If Python offers that call as one that can be repeated,
// sends nothing else, and has written the very bytes that the core would have, the core sends it from then on.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <chrono>
#include <optional>

#include "scan.h"

using torch::jit::Stack;

struct Lesson {
  int entries = 0;  // into any lease, by this thread, other than to define a template
  Lane* lane = nullptr;
  Terms terms;
  uint32_t version;
  std::string arguments;
  std::vector<int64_t> made;  // slots
};

inline thread_local Lesson* lesson = nullptr;
inline thread_local int paused = 0;  // a bit for each reason why every call goes to Python

class Cached : public c10::OperatorKernel {
 public:
  Cached(c10::SafeKernelFunction python, const c10::FunctionSchema& schema, Varying varying, int family, bool bumps)
      : python_(std::move(python)), family_(family), bumps_(bumps) {
    for (auto& argument : schema.arguments()) {
      auto type = argument.real_type();
      auto kind = (type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type)->kind();
      bool names_a_choice = kind == c10::TypeKind::ScalarTypeType || kind == c10::TypeKind::LayoutType ||
                            kind == c10::TypeKind::MemoryFormatType;
      formals_.push_back({argument.default_value(), names_a_choice ? Varying::NONE : varying, argument.kwarg_only(),
                          argument.alias_info() && argument.alias_info()->isWrite()});
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    static thread_local Scan scan;
    for (bool resumed = false; !paused; resumed = true) {
      auto began = std::chrono::steady_clock::now();
      int64_t settings = read_settings(family_);
      if (!take_apart(*stack, settings, scan)) break;
      switch (send(scan, settings, *stack, began)) {
        case SENT: return;
        case UNKNOWN: return learn(scan, op, keys, stack);
        case SHUT:
          if (!resumed) {
            resume(scan.device);
            continue;
          }
        case DOUBTFUL: break;
      }
      break;
    }
    python_.callBoxed(op, keys, stack);
  }

 private:
  enum Outcome { SENT, UNKNOWN, SHUT, DOUBTFUL };
  struct Formal {
    std::optional<c10::IValue> usual;
    Varying varying;
    bool keyword, written;
  };
  static constexpr size_t LONGEST_CALL = 1 << 16, KEYS_FOR_A_SLOT = 8;

  c10::SafeKernelFunction python_;
  std::vector<Formal> formals_;
  int family_;
  bool bumps_;  // the versions of its first list, which PyTorch leaves to the foreach kernels

  // Have Python take the batch, send it if it is full, and open the gate.
  static void resume(int device) {
    static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("neargpu::resume", "");
    Stack stack{device};
    op.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  }

  // A Python kernel is not given keywords and last arguments that have their defaults.
  bool take_apart(const Stack& stack, int64_t settings, Scan& scan) const {
    const c10::IValue* given = stack.data() + stack.size() - formals_.size();
    auto is_usual = [&](size_t at) { return formals_[at].usual && !given[at].isTensor() && *formals_[at].usual == given[at]; };
    size_t passed = formals_.size();
    while (passed && (formals_[passed - 1].keyword || is_usual(passed - 1))) --passed;
    scan.begin(this, settings);
    for (size_t at = 0; at < formals_.size(); ++at) {
      if (at >= passed && (!formals_[at].keyword || is_usual(at))) scan.key += 'D';
      else if (!scan.add(given[at], formals_[at].varying, formals_[at].written)) return false;
    }
    if (bumps_ && !c10::InferenceMode::is_enabled())
      for (auto& item : given[0].toListRef())
        if (item.toTensor().is_inference()) return false;
    return scan.device >= 0 && scan.device < DEVICES && !scan.may_overlap();
  }

  Outcome send(const Scan& scan, int64_t settings, Stack& stack, std::chrono::steady_clock::time_point began) {
    size_t base = stack.size() - formals_.size();
    c10::SmallVector<c10::IValue, 4> results;
    {
      std::lock_guard locked(state.lock);
      Lane* lane = state.lanes[scan.device];
      if (!lane) return UNKNOWN;
      auto found = lane->plans.find(scan.key);
      if (found == lane->plans.end()) return UNKNOWN;
      const Plan& plan = found->second;
      Figures& figures = lane->figures;
      if (lane->settings[family_] != settings || figures.held + plan.terms.needs > figures.safe) return DOUBTFUL;
      if (!scan.keeps_to(plan.terms)) return DOUBTFUL;
      if (!lane->is_open() || lane->dead.size() > FREES_AT_ONCE) return SHUT;

      int64_t first = state.lowest_handle -= plan.tensors, handle = first;
      for (auto& returned : plan.returns) results.push_back(make(*lane, returned, stack.data() + base, handle));
      lane->batch += "\x96\x01";  // a Call
      pack::integer(lane->batch, plan.terms.slot), scan.write(lane->batch), pack::integer(lane->batch, first);
      lane->write_dead();
      ++lane->commands, --lane->credit, ++figures.calls, figures.moves += plan.terms.moves, figures.waiting = true;
      figures.nanoseconds += std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
    }
    if (lesson) lesson->entries += 2;
    if (bumps_)
      for (auto& item : stack[base].toListRef())
        if (!item.toTensor().is_inference()) item.toTensor().unsafeGetTensorImpl()->bump_version();
    stack.resize(base);
    for (auto& result : results) stack.push_back(std::move(result));
    return SENT;
  }

  static c10::IValue make(Lane& lane, const Returned& returned, const c10::IValue* given, int64_t& handle) {
    if (returned.kind == Returned::TENSOR) return make_tensor(lane, returned.layouts[0], handle++);
    if (returned.kind != Returned::LIST) return returned.kind == Returned::ARGUMENT ? given[returned.argument] : returned.constant;
    c10::List<at::Tensor> list;
    list.reserve(returned.layouts.size());
    for (auto& layout : returned.layouts) list.push_back(make_tensor(lane, layout, handle++));
    return list;
  }

  void learn(const Scan& scan, const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    size_t base = stack->size() - formals_.size();
    int device = scan.device;
    std::string key = scan.key, arguments;  // copies, since the Python kernel may come here again
    scan.write(arguments);
    std::vector<const void*> given;
    for (size_t at = base; at < stack->size(); ++at)
      given.push_back((*stack)[at].isTensor() && formals_[at - base].written ? (*stack)[at].unsafeToTensorImpl() : nullptr);

    struct Within : Lesson {
      Lesson* outer = std::exchange(lesson, this);
      ~Within() {
        if ((lesson = outer) && entries) outer->entries += 2;
      }
    } seen;
    python_.callBoxed(op, keys, stack);
    if (seen.entries != 1 || !seen.lane || seen.arguments != arguments || arguments.size() > LONGEST_CALL) return;

    Plan plan{seen.terms};
    for (size_t at = base; at < stack->size(); ++at)
      if (!describe((*stack)[at], given, seen.made, plan)) return;
    std::lock_guard locked(state.lock);
    Lane& lane = *seen.lane;
    if (size_t(plan.tensors) != seen.made.size() || lane.device != device || lane.over) return;
    if (lane.versions[plan.terms.slot] != seen.version) return;
    if (auto& known = lane.keys_by_slot[plan.terms.slot]; known.size() < KEYS_FOR_A_SLOT)
      if (lane.plans.emplace(key, std::move(plan)).second) known.push_back(std::move(key));
  }

  // Add a returned value to a plan, or return false if it cannot be made again.
  static bool describe(const c10::IValue& value, const std::vector<const void*>& given, const std::vector<int64_t>& made,
                       Plan& plan) {
    Returned& returned = plan.returns.emplace_back();
    auto is_next = [&](const c10::IValue& item) {
      if (!item.isTensor() || !item.toTensor().has_storage() || size_t(plan.tensors) == made.size()) return false;
      auto& tensor = item.toTensor();
      returned.layouts.push_back({tensor.dtype(), c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()),
                                  int64_t(tensor.storage().nbytes())});
      return slot_of(tensor) == made[plan.tensors++] && !tensor.storage_offset() && !tensor.is_conj() && !tensor.is_neg();
    };
    if (value.isNone() || value.isInt() || (value.isTensor() && !value.toTensor().defined()))
      return returned.constant = value, true;
    if (value.isList()) {
      returned.kind = Returned::LIST;
      return std::all_of(value.toListRef().begin(), value.toListRef().end(), is_next);
    }
    if (!value.isTensor()) return false;
    returned.argument = std::find(given.begin(), given.end(), value.unsafeToTensorImpl()) - given.begin();
    returned.kind = returned.argument < given.size() ? Returned::ARGUMENT : Returned::TENSOR;
    return returned.kind == Returned::ARGUMENT || is_next(value);
  }
};
