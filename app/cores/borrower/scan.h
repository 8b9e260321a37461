// Splits a call's arguments into a plan's key and the call's own values, as `scan` in dispatch/arguments.py does.
#pragma once

#include <ATen/Context.h>

#include <algorithm>
#include <cmath>

#include "lane.h"

enum class Varying { NONE, FLOATS, ALL };  // which numbers travel with each call, and are no part of its template

// In the order of FAMILIES in dispatch/core.py. Each reads what internals.SETTINGS lists for it, and the basic ones.
enum Family { BASIC, MATMUL, CONVOLUTION, CUDNN, ALL };

inline int64_t read_settings(int family) {
  auto& context = at::globalContext();
  int64_t bits = int64_t(c10::get_default_dtype_as_scalartype());
  auto add = [&](auto value, int width = 1) { bits = bits << width | int64_t(value); };
  auto precision = [&](at::Float32Op op) { add(context.float32Precision(at::Float32Backend::CUDA, op), 3); };
  add(context.deterministicAlgorithms()), add(context.deterministicAlgorithmsWarnOnly());
  if (family == BASIC) return bits;
  if (family != MATMUL) add(context.userEnabledCuDNN());
  if (family == MATMUL || family == ALL) {
    add(context.allowFP16AccumulationCuBLAS()), precision(at::Float32Op::MATMUL);
    add(context.allowFP16ReductionCuBLAS(), 2), add(context.allowBF16ReductionCuBLAS(), 2);
  }
  if (family == CONVOLUTION || family == ALL)
    add(context.benchmarkCuDNN()), add(context.deterministicCuDNN()), precision(at::Float32Op::CONV);
  if (family != ALL) return bits;
  add(context.userEnabledFlashSDP()), add(context.userEnabledMemEfficientSDP()), add(context.userEnabledMathSDP());
  add(context.userEnabledCuDNNSDP()), add(context.allowFP16BF16ReductionMathSDP()), precision(at::Float32Op::RNN);
  static_assert(at::num_sdp_backends <= 8, "the settings must fit in 63 bits");
  for (auto backend : context.sDPPriorityOrder()) add(int(backend) & 7, 3);
  return bits;
}

// Its methods return false for what only Python can forward.
class Scan {
 public:
  std::string key;
  int device;

  void begin(const void* kernel, int64_t settings) {
    key.clear(), inputs_.clear(), numbers_.clear(), scalars_.clear(), read_.clear(), written_.clear();
    input_count_ = number_count_ = 0, device = -1;
    word(reinterpret_cast<int64_t>(kernel)), word(settings);
  }

  bool add(const c10::IValue& item, Varying varying, bool written) {
    if (item.isTensor()) return tensor(item.toTensor(), varying, written);
    if (item.isInt()) return integer(item.toInt(), varying);
    if (item.isNone()) return key += 'N', true;
    if (item.isDouble()) return real(item.toDouble(), varying);
    if (item.isBool()) return key += item.toBool() ? 'Y' : 'n', true;
    if (item.isString()) return key += 's', word(item.toStringRef().size()), key += item.toStringRef(), true;
    if (item.isDevice()) return key += 'd', on(item.toDevice());
    if (!item.isList()) return false;
    key += '[';
    for (auto& each : item.toListRef())
      if (!add(each, varying, written)) return false;
    return key += ']', true;
  }

  // The inputs and numbers of a Call.
  void write(std::string& out) const {
    pack::array(out, input_count_), out += inputs_;
    pack::array(out, number_count_), out += numbers_;
  }

  // Whether it reads a storage that it writes. Python then looks at whether the views overlap.
  bool may_overlap() {
    if (written_.empty() || read_.empty()) return false;
    std::sort(written_.begin(), written_.end());
    return std::any_of(read_.begin(), read_.end(),
                       [&](int64_t slot) { return std::binary_search(written_.begin(), written_.end(), slot); });
  }

  bool keeps_to(const Terms& terms) const {
    return std::all_of(scalars_.begin(), scalars_.end(), [&](double value) {
      return (value >= terms.lowest && value <= terms.highest) || !(terms.whole || std::isfinite(value));
    });
  }

 private:
  std::string inputs_, numbers_;
  size_t input_count_, number_count_;
  std::vector<double> scalars_;
  std::vector<int64_t> read_, written_;

  void word(int64_t value) { key.append(reinterpret_cast<const char*>(&value), sizeof value); }
  void words(c10::IntArrayRef values) { key.append(reinterpret_cast<const char*>(values.data()), 8 * values.size()); }

  bool integer(int64_t value, Varying varying) {
    key += 'i';
    if (varying != Varying::ALL) return word(value), true;
    return pack::integer(numbers_, value), ++number_count_, scalars_.push_back(value), true;
  }

  bool real(double value, Varying varying) {
    key += 'f';
    if (varying == Varying::NONE) return pack::real(key, value), true;
    return pack::real(numbers_, value), ++number_count_, scalars_.push_back(value), true;
  }

  bool on(c10::Device place) {
    int index = place.has_index() ? place.index() : state.one_device ? 0 : -1;
    if (!place.is_privateuseone() || index < 0 || (device >= 0 && device != index)) return false;
    return device = index, true;
  }

  bool tensor(const at::Tensor& tensor, Varying varying, bool written) {
    if (!tensor.defined()) return key += 'N', true;
    if (!tensor.has_storage()) return false;
    if (tensor.is_cpu()) return single_value(tensor, varying);
    if (!on(tensor.device())) return false;
    word('T' | int64_t(tensor.scalar_type()) << 8 | tensor.dim() << 16 | tensor.is_conj() << 24 | tensor.is_neg() << 25);
    words(tensor.sizes()), words(tensor.strides());
    if (!tensor.numel()) return true;
    auto pointer = reinterpret_cast<uint64_t>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
    int64_t slot = pointer >> OFFSET_BITS;
    if (slot < FIRST_SLOT || slot >= SLOTS || neargpu_handles[slot] == GONE) return false;
    (written ? written_ : read_).push_back(slot);
    pack::integer(inputs_, neargpu_handles[slot]), pack::integer(numbers_, pointer & ((1ull << OFFSET_BITS) - 1));
    return ++input_count_, ++number_count_, true;
  }

  // A number that PyTorch has wrapped, which Python sees as a number, or a CPU tensor with no dimensions.
  bool single_value(const at::Tensor& tensor, Varying varying) {
    if (tensor.dim() || tensor.is_neg() || !tensor.storage().data()) return false;
    c10::IValue value;
    switch (tensor.scalar_type()) {
      case at::kDouble: value = *static_cast<const double*>(tensor.const_data_ptr()); break;
      case at::kFloat: value = double(*static_cast<const float*>(tensor.const_data_ptr())); break;
      case at::kLong: value = *static_cast<const int64_t*>(tensor.const_data_ptr()); break;
      case at::kBool: value = *static_cast<const bool*>(tensor.const_data_ptr()); break;
      default: return false;
    }
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return add(value, varying, false);
    word('H' | int64_t(tensor.scalar_type()) << 8);
    if (value.isBool()) return pack::boolean(numbers_, value.toBool()), ++number_count_, true;
    return add(value, Varying::ALL, false);
  }
};
