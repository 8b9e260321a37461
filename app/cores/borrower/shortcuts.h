// Does what the Python kernels do that only pass a call on: views, whole layers, autocast and the device guard.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

class Shortcut : public c10::OperatorKernel {
 public:
  enum Kind { VIEW, WHOLE, LINEAR, GROUP_NORM, CAST_LOW, CAST_FLOAT };  // as in dispatch/core.py

  Shortcut(c10::SafeKernelFunction python, Kind kind) : python_(std::move(python)), kind_(kind) {}

  static c10::DispatchKey key_of(Kind kind) {
    if (kind == VIEW) return c10::DispatchKey::PrivateUse1;
    return kind >= CAST_LOW ? c10::DispatchKey::AutocastPrivateUse1 : c10::DispatchKey::AutogradPrivateUse1;
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (kind_ == VIEW) return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    c10::IValue* end = stack->data() + stack->size();
    c10::IValue* given = end - op.schema().arguments().size();
    if (kind_ >= CAST_LOW) {
      c10::impl::ExcludeDispatchKeyGuard outside(c10::DispatchKey::AutocastPrivateUse1);
      auto dtype = kind_ == CAST_LOW ? at::autocast::get_autocast_dtype(c10::kPrivateUse1) : at::kFloat;
      for (; given < end; ++given) cast(*given, dtype);
      return op.callBoxed(stack);
    }
    // The rest follows `_with_autograd` in dispatch/layers.py.
    auto below = (keys & c10::after_autograd_keyset).remove(c10::DispatchKey::ADInplaceOrView);
    bool plain = below.highestPriorityTypeId() == c10::DispatchKey::PrivateUse1, wanted = false;
    for (auto* item = given; item < end && plain; ++item) {
      if (!item->isTensor() || !item->toTensor().defined()) continue;
      wanted |= item->toTensor().requires_grad() && c10::GradMode::is_enabled();
      plain = !item->toTensor()._fw_grad(0).defined();
    }
    if (!plain) return python_.callBoxed(op, keys, stack);
    auto& source = given->toTensor();
    if (kind_ == LINEAR ? wanted || (source.dim() > 2 && !source.is_contiguous()) : kind_ == GROUP_NORM && source.is_contiguous())
      return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    wanted ? python_.callBoxed(op, keys, stack) : op.redispatchBoxed(below, stack);
  }

 private:
  c10::SafeKernelFunction python_;
  Kind kind_;

  static void cast(c10::IValue& item, at::ScalarType dtype) {
    if (item.isTensor()) item = at::autocast::cached_cast(dtype, item.toTensor(), c10::kPrivateUse1);
    if (item.isTensorList()) item = at::autocast::cached_cast(dtype, at::TensorList(item.toTensorVector()), c10::kPrivateUse1);
  }
};

// It answers as PyTorch's guard for Python does, without taking the GIL.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kPrivateUse1> {
  c10::Device getDevice() const override { return {c10::kPrivateUse1, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(getDevice()); }
};
