// Turns a template into the arguments of a boxed operator. Python has held it to the allowlist, and run it once.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/safe_numerics.h>

#include <map>
#include <optional>

#include "reader.h"

using c10::IValue, c10::TypeKind;

inline c10::Device place(c10::kCPU);
inline std::map<std::string, int64_t, std::less<>> dtypes;  // by name, from Python

// How a tensor lies in its storage.
struct Form {
  at::ScalarType dtype;
  std::vector<int64_t> shape, strides;
  int64_t itemsize, span;  // in bytes, from its first element to its last

  Form(const Tree& name, const Tree& sizes, const Tree* steps) : shape(sizes.counts()), strides(steps ? steps->counts() : shape) {
    auto found = dtypes.find(name.text);
    require(found != dtypes.end() && shape.size() == strides.size() && shape.size() <= 64);
    dtype = at::ScalarType(found->second), span = itemsize = c10::elementSize(dtype);
    for (size_t at = 0; at < shape.size(); ++at) {
      int64_t reach;
      require(!__builtin_mul_overflow(std::max<int64_t>(shape[at] - 1, 0), strides[at], &reach));
      require(!__builtin_mul_overflow(reach, itemsize, &reach) && !__builtin_add_overflow(span, reach, &span));
    }
    if (std::count(shape.begin(), shape.end(), 0)) span = 0;
  }
  explicit Form(const Tree& spec) : Form(spec[0], spec[1], &spec[2]) {}

  at::Tensor empty(c10::Device device = place) const { return at::empty_strided(shape, strides, at::dtype(dtype).device(device)); }

  bool fits(const at::Tensor& tensor) const {
    return tensor.scalar_type() == dtype && tensor.sizes() == shape && tensor.strides() == strides && !tensor.is_conj() &&
           !tensor.is_neg();
  }
};

// The storage behind a handle.
struct Stored {
  at::Tensor view;  // the latest, since most tensors are used in one way only
  int64_t nbytes = 0;
  std::vector<Stored> saved;  // by a graph, if this is its token

  int64_t charged() const {
    int64_t total = nbytes;
    for (auto& each : saved) total += each.nbytes;
    return total;
  }

  const at::Tensor& viewed(const Form& layout, int64_t offset) {
    require(offset >= 0 && offset % layout.itemsize == 0 && layout.span <= nbytes - offset);
    if (view.storage_offset() * layout.itemsize != offset || !layout.fits(view)) {
      auto keys = view.key_set().remove(c10::DispatchKey::Conjugate).remove(c10::DispatchKey::Negative);
      view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(view.storage()), keys,
                                                      c10::scalarTypeToTypeMeta(layout.dtype));
      view.unsafeGetTensorImpl()->set_sizes_and_strides(layout.shape, layout.strides, offset / layout.itemsize);
    }
    return view;
  }
};

// What one call fills its template with.
struct Given {
  const std::vector<Stored*>& inputs;
  const std::vector<Value>& numbers;
  size_t next_input = 0, next_number = 0;

  Stored& input() { return require(next_input < inputs.size()), *inputs[next_input++]; }
  const Value& number() { return require(next_number < numbers.size()), numbers[next_number++]; }
};

// Give a plain value the type that an operator takes there.
inline IValue converted(const Value& value, TypeKind type) {
  if (type == TypeKind::StringType) return value.as(Value::TEXT), std::string(value.text);
  if (type == TypeKind::IntType || type == TypeKind::SymIntType) return value.as(Value::INT);
  if (type == TypeKind::BoolType) return bool(value.as(Value::BOOL));
  require(value.kind == Value::BOOL || value.kind == Value::INT || value.kind == Value::REAL);
  if (type == TypeKind::FloatType) return value.kind == Value::REAL ? value.real : double(value.integer);
  at::Scalar number = value.kind == Value::REAL ? at::Scalar(value.real)
                      : value.kind == Value::INT ? at::Scalar(value.integer)
                                                 : at::Scalar(bool(value.integer));
  if (type == TypeKind::NumberType) return number;
  return require(type == TypeKind::TensorType), at::native::wrapped_scalar_tensor(number);
}

class Argument {
 public:
  explicit Argument(IValue constant) : constant_(std::move(constant)) {}

  Argument(const Tree& item, c10::TypePtr type) : type_(std::move(type)) {
    bool optional = type_->kind() == TypeKind::OptionalType;
    if (optional) type_ = type_->containedType(0);
    if (item.kind == Value::NIL) {
      require(optional || type_->kind() == TypeKind::TensorType);
      if (!optional) constant_ = at::Tensor();
    } else if (item.kind != Value::ARRAY) {
      constant_ = converted(item, type_->kind());
    } else {
      take_tagged(item);
    }
  }

  bool is_tensor() const { return tag_ == TENSOR; }
  const Form& layout() const { return *layout_; }

  IValue fill(Given& given) const {
    switch (tag_) {
      case TENSOR: {
        if (!layout_->span) return layout_->empty();
        Stored& stored = given.input();
        return stored.viewed(*layout_, given.number().as(Value::INT));
      }
      case NUMBER: return converted(given.number(), type_->kind());
      case HOST: return at::scalar_tensor(converted(given.number(), TypeKind::NumberType).toScalar(), layout_->dtype);
      case LIST: {
        c10::impl::GenericList list(type_->containedType(0));
        list.reserve(items_.size());
        for (auto& item : items_) list.push_back(item.fill(given));
        return list;
      }
      default: return constant_;
    }
  }

 private:
  enum Tag { TENSOR = 0, NUMBER = 1, HOST = 2, LIST = 3, CONSTANT = 5 } tag_ = CONSTANT;  // as in protocol/ops/tensors.py
  c10::TypePtr type_;
  IValue constant_;
  std::optional<Form> layout_;
  std::vector<Argument> items_;

  void take_tagged(const Tree& item) {
    auto is = [&](TypeKind kind) { require(type_->kind() == kind); };
    switch (item[0].as(Value::INT)) {
      case TENSOR:
        is(TypeKind::TensorType), require(item[4].as(Value::INT) == 0);  // no tape, and not conjugated
        tag_ = TENSOR, layout_.emplace(item[1], item[2], &item[3]);
        return;
      case HOST:
        is(TypeKind::TensorType), tag_ = HOST, layout_.emplace(item[1], item[2], nullptr);
        return require(layout_->shape.empty() && !at::isComplexType(layout_->dtype));
      case NUMBER: tag_ = NUMBER; return;
      case CONSTANT: constant_ = named(item[1].text); return is(TypeKind::IntType);
      case LIST: {
        is(TypeKind::ListType), tag_ = LIST;
        for (size_t at = 1; at < item.items.size(); ++at) items_.emplace_back(item[at], type_->containedType(0));
        if (std::all_of(items_.begin(), items_.end(), [](auto& each) { return each.tag_ == CONSTANT; })) {
          Given nothing{{}, {}};
          constant_ = fill(nothing), tag_ = CONSTANT;
        }
        return;
      }
    }
    throw Unusual();
  }

  static IValue named(std::string_view name) {
    if (auto found = dtypes.find(name); found != dtypes.end()) return found->second;
    if (name == "strided") return at::kStrided;
    if (name == "contiguous_format") return at::MemoryFormat::Contiguous;
    if (name == "preserve_format") return at::MemoryFormat::Preserve;
    if (name == "channels_last") return at::MemoryFormat::ChannelsLast;
    return require(name == "channels_last_3d"), at::MemoryFormat::ChannelsLast3d;
  }
};

// A Define: its tag, slot, engine, operation, arguments, keywords and results.
struct Operation {
  std::string name;
  std::optional<c10::OperatorHandle> op;  // none for storage.new
  std::vector<std::pair<size_t, Argument>> arguments;  // with their places, in the order in which they take values
  std::vector<size_t> written;                         // among those
  std::vector<std::optional<Form>> results;

  explicit Operation(const Tree& define) : name(define[3].text) {
    for (auto& spec : (define[6].as(Value::ARRAY), define[6].items))
      results.push_back(spec[0].text.empty() ? std::nullopt : std::optional(Form(spec)));
    if (name == "storage.new") {
      require(results.size() == 1 && results[0]);
      return;
    }
    size_t dot = std::min(name.find('.'), name.size());
    op = c10::Dispatcher::singleton().findSchema({"aten::" + name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
    require(op.has_value());
    auto& formals = op->schema().arguments();
    std::vector<bool> taken(formals.size());
    auto take = [&](size_t at, const Tree& item) {
      require(at < formals.size() && !taken[at]), taken[at] = true;
      Argument argument(item, formals[at].type());
      bool writes = formals[at].alias_info() && formals[at].alias_info()->isWrite();
      // An empty out= tensor is there to be resized, and then counts as a result.
      if (writes && argument.is_tensor()) require(argument.layout().span), written.push_back(arguments.size());
      arguments.emplace_back(at, std::move(argument));
    };
    for (size_t at = 0; at < define[4].items.size(); ++at) take(at, define[4][at]);
    for (size_t at = 0; at < define[5].items.size(); at += 2)
      take(op->schema().argumentIndexWithName(define[5][at].text).value_or(formals.size()), define[5][at + 1]);
    for (size_t at = 0; at < formals.size(); ++at) {
      if (taken[at]) continue;
      require(formals[at].default_value().has_value());
      arguments.emplace_back(at, Argument(formals[at].name() == "device" ? place : *formals[at].default_value()));
    }
  }
};
