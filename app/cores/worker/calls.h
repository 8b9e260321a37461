// Runs operations and graphs, and holds their results to the prediction as engines/pytorch/stored.py does.
#pragma once

#include <ATen/ops/zeros.h>

#include <deque>
#include <variant>

#include "templates.h"

// A result that the borrower cannot take. Python raises it as Unsupported.
struct Unexpected : std::runtime_error {
  using runtime_error::runtime_error;
};

inline Stored keep(IValue value, const Form& layout) {
  at::Tensor result = value.isTensor() ? std::move(value).toTensor() : at::Tensor();
  if (!result.defined() || result.scalar_type() != layout.dtype || result.sizes() != layout.shape)
    throw Unexpected(c10::str("Its result is ", result.defined() ? c10::str(result.scalar_type(), " of shape ", result.sizes()) : "None",
                              ", where PyTorch on the borrower gives ", layout.dtype, " of shape ",
                              c10::IntArrayRef(layout.shape), ". Compute this step on the CPU."));
  bool own = result.use_count() == 1 && result.storage().use_count() == 1;  // and so no input, nor another result
  own = own && int64_t(result.storage().nbytes()) == layout.span && result.device() == place;
  for (size_t at = 0; own && at < layout.shape.size(); ++at) own = layout.shape[at] < 2 || result.strides()[at] == layout.strides[at];
  if (!own || result.is_conj() || result.is_neg()) result = layout.empty().copy_(result);
  return {std::move(result), layout.span};
}

// Add an operation's results. It throws Unusual only before the operator has run.
inline void run_operation(const Operation& operation, Given given, std::vector<Stored>& made) {
  if (!operation.op) return made.push_back({operation.results[0]->empty().zero_(), operation.results[0]->span});
  torch::jit::Stack stack(operation.arguments.size());
  for (auto& [at, argument] : operation.arguments) stack[at] = argument.fill(given);
  c10::SmallVector<at::Tensor, 2> written;
  for (size_t at : operation.written) written.push_back(stack[operation.arguments[at].first].toTensor());
  operation.op->callBoxed(stack);

  for (size_t at = 0; at < written.size(); ++at) {  // the borrower would never learn of a change to their layouts
    auto& layout = operation.arguments[operation.written[at]].second.layout();
    if (layout.fits(written[at])) continue;
    if (written[at].sizes() != layout.shape)
      throw Unexpected(c10::str("It would resize a tensor from ", c10::IntArrayRef(layout.shape), " to ", written[at].sizes(),
                                ". Pass one of that shape."));
    Stored same{written[at], int64_t(written[at].storage().nbytes())};
    at::Tensor values = written[at].clone();
    try {
      same.viewed(layout, written[at].storage_offset() * layout.itemsize).copy_(values);
    } catch (Unusual) {
      throw Unexpected("It would move a tensor within its storage. Compute this step on the CPU.");
    }
  }
  if (operation.results.empty()) return;
  if (stack.size() == 1 && stack[0].isList()) stack = torch::jit::pop(stack).toList().vec();
  if (stack.size() != operation.results.size()) throw Unexpected("It has another number of results than the borrower expects.");
  for (size_t at = 0; at < stack.size(); ++at)
    if (operation.results[at]) made.push_back(keep(std::move(stack[at]), *operation.results[at]));
}

inline void read_numbers(Reader& reader, std::vector<Value>& numbers) {
  numbers.clear();
  for (int64_t count = reader.array(); count--;) {
    numbers.push_back(reader.next());
    require(numbers.back().kind >= Value::BOOL && numbers.back().kind <= Value::REAL);
  }
}

// As in protocol/ops/graphs.py. Python has applied the settings that it starts with.
class Graph {
 public:
  const char* running = "";  // the operation, for an error's message

  explicit Graph(std::string_view encoded) {
    Reader reader(encoded.data(), encoded.size());
    Tree graph(reader);
    inputs_ = graph[0].as(Value::INT), restored_ = graph[1].as(Value::INT);
    results_ = graph[4].counts(), saved_ = graph[5].counts();
    require(inputs_ < MOST_REGISTERS && restored_ < MOST_REGISTERS);
    for (auto& each : graph[2].items) templates_.push_back(template_of(each));
    std::vector<int64_t> last_use(inputs_ + restored_, -1);
    for (auto& each : graph[3].items) {
      Step step{size_t(each[0].as(Value::INT)), each[1].counts(), {each[2].items.begin(), each[2].items.end()}};
      require(step.what < templates_.size());
      for (size_t input : step.inputs) require(input < last_use.size()), last_use[input] = steps_.size();
      size_t made = std::holds_alternative<Stored>(templates_[step.what]);
      if (auto* operation = std::get_if<Operation>(&templates_[step.what]))
        for (auto& result : operation->results) made += result.has_value();
      last_use.resize(last_use.size() + made, steps_.size());
      steps_.push_back(std::move(step));
    }
    for (auto* kept : {&results_, &saved_})
      for (size_t at : *kept) require(at >= inputs_ + restored_ && at < last_use.size() && last_use[at] >= 0), last_use[at] = -1;
    for (size_t at = inputs_; at < last_use.size(); ++at)
      if (last_use[at] >= 0) steps_[last_use[at]].frees.push_back(at);
    registers_ = last_use.size();
  }

  // `used` loses what a token gives up.
  void run(const std::vector<Stored*>& given, const std::vector<Value>& numbers, std::vector<Stored>& made, int64_t& used) {
    require(given.size() == inputs_ + bool(restored_));
    std::vector<Stored> own;  // the registers after the inputs
    if (restored_) {
      Stored& token = *given.back();
      require(token.saved.size() == restored_ && !numbers.empty() && numbers[0].kind == Value::BOOL);
      if (numbers[0].integer) used -= token.charged() - token.nbytes;
      own = numbers[0].integer ? std::exchange(token.saved, {}) : token.saved;
    }
    own.reserve(registers_);
    std::vector<Stored*> inputs;
    for (auto& step : steps_) {
      inputs.clear();
      for (size_t at : step.inputs) inputs.push_back(at < inputs_ ? given[at] : &own[at - inputs_]);
      if (auto* operation = std::get_if<Operation>(&templates_[step.what])) {
        running = operation->name.c_str();
        try {
          run_operation(*operation, {inputs, step.numbers}, own);
        } catch (Unusual) {  // earlier steps have run, so it is too late for Python
          throw Unexpected("An input is smaller than the one that the graph was recorded with.");
        }
      } else if (auto* constant = std::get_if<Stored>(&templates_[step.what])) {
        own.push_back({constant->view.clone(), constant->nbytes});
      }
      for (size_t at : step.frees) own[at - inputs_] = {};
    }
    for (size_t at : results_) made.push_back(std::move(own[at - inputs_]));
    if (saved_.empty()) return;
    Stored& token = made.emplace_back(Stored{at::zeros(1, at::kByte), 1});
    for (size_t at : saved_) token.saved.push_back(std::move(own[at - inputs_]));
  }

 private:
  static constexpr size_t MOST_REGISTERS = 1 << 20;
  struct Step {
    size_t what;
    std::vector<int64_t> inputs;
    std::vector<Value> numbers;
    std::vector<size_t> frees;
  };
  using Template = std::variant<std::monostate, Operation, Stored>;  // the settings, an operation or a constant

  size_t inputs_, restored_, registers_;
  std::vector<Template> templates_;
  std::vector<Step> steps_;
  std::vector<int64_t> results_, saved_;

  static Template template_of(const Tree& item) {
    if (item[0].as(Value::INT) == 0) return item[3].text == "device.settings" ? Template() : Template(Operation(item));
    Form layout(item[1]);
    require(size_t(layout.span) == item[2].text.size());
    at::Tensor host = layout.empty(c10::kCPU);
    if (layout.span) std::memcpy(host.mutable_data_ptr(), item[2].text.data(), layout.span);
    return Stored{layout.empty().copy_(host), layout.span};
  }
};
