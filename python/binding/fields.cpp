#include "binding/fields.hpp"

#include <algorithm>
#include <array>

#include "program/parse.hpp"
#include "support/text.hpp"

namespace stretto::binding {
namespace {

constexpr std::array kDTypes = {std::pair("bfloat16", DType::BFloat16), std::pair("float16", DType::Float16),
                                std::pair("float32", DType::Float32),   std::pair("int32", DType::Int32),
                                std::pair("int64", DType::Int64),       std::pair("bool", DType::Bool)};
constexpr std::array kFormats = {std::pair("fp8", DType::Fp8), std::pair("mxfp8", DType::MxFp8),
                                 std::pair("nvfp4", DType::NvFp4)};

}  // namespace

void Fields::dtype(FieldName name, DType& target) { choice(name, target, std::span(kDTypes).first<3>()); }

void Fields::dtypes(FieldName name, std::vector<DType>& target) { choice(name, target, kDTypes); }

void Fields::format(FieldName name, Precision& target) { choice(name, target, kFormats); }

void Fields::addresses(FieldName name, std::vector<void*>& target) {
  std::vector<int64_t> numbers;
  option(name, numbers);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives addresses as integers.
  for (const int64_t number : numbers) target.push_back(reinterpret_cast<void*>(number));
}

std::optional<std::string> Fields::source(FieldName name) {
  std::optional<std::string> lines;
  option(name, lines);
  if (described_ != nullptr) described_->back().is_program = true;
  return lines;
}

void Fields::program(FieldName name, Program& target) {
  if (const std::optional<std::string> lines = source(name)) target = detail::parse(*lines);
}

void Fields::mod(FieldName name, std::optional<Mod>& target) {
  if (const std::optional<std::string> lines = source(name)) target = detail::parse_mod(*lines);
}

void Fields::operands(std::vector<Operand>& target) {
  std::vector<std::optional<Matrix>> tensors;
  std::vector<double> numbers;
  std::string kinds;
  tensor("operands", tensors, kByToken);
  option("numbers", numbers);
  option("operand_kinds", kinds);
  require(kinds.size() == tensors.size() && std::ranges::count(kinds, 'n') == std::ssize(numbers),
          "`operand_kinds` must have a letter for each of `operands`, and an n for each of `numbers`.");
  target.reserve(tensors.size());
  auto number = numbers.begin();
  for (size_t i = 0; i < tensors.size(); ++i)
    target.emplace_back(kinds[i] == 'n' ? Operand(*number++) : Operand(tensors[i])).repeats = kinds[i] == 'r';
}

void Fields::begin_outputs() {
  are_outputs_ = true;
  tensors_.begin_outputs();
}

void Fields::end() const {
  const auto arguments = nb::borrow<nb::dict>(arguments_);
  if (found_ == arguments.size()) return;
  const std::span<const Field> read = fields_.first(next_);
  for (const auto& argument : arguments) {
    if (std::ranges::none_of(read, [&](const Field& field) { return field.key.equal(argument.first); }))
      throw nb::type_error(
          text("The operation has no argument ", nb::repr(argument.first).c_str(), ".").c_str());
  }
}

Field& Fields::add(FieldName name, std::string type, nb::object default_value) {
  const std::string joined = text(name.first, name.second);
  return described_->emplace_back(Field{joined, std::move(type), PyUnicode_InternFromString(joined.c_str()),
                                        default_value.release(), are_outputs_});
}

nb::handle Fields::next() {
  const nb::handle value = PyDict_GetItem(arguments_.ptr(), fields_[next_++].key.ptr());
  if (value) ++found_;
  return value;
}

std::span<PyObject*> Fields::items_of(nb::handle sequence) const {
  if (!nb::isinstance<nb::list>(sequence) && !nb::isinstance<nb::tuple>(sequence))
    refuse_value(sequence, "a list");
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

void Fields::read_scalar(nb::handle value, bool& target) { target = static_cast<bool>(nb::bool_(value)); }

void Fields::read_scalar(nb::handle value, int& target) const {
  int64_t wide = 0;
  read_scalar(value, wide);
  if (!std::in_range<int>(wide)) refuse_value(value, "an integer of 32 bits");
  target = static_cast<int>(wide);
}

void Fields::read_scalar(nb::handle value, int64_t& target) const {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  PyErr_Clear();
  if (!index || !nb::try_cast(index, target)) refuse_value(value, "an integer of 64 bits");
}

void Fields::read_scalar(nb::handle value, double& target) const {
  target = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() == nullptr) return;
  PyErr_Clear();
  refuse_value(value, "a number");
}

void Fields::read_scalar(nb::handle value, std::string& target) const {
  if (!nb::try_cast(value, target)) refuse_value(value, "a string");
}

bool Fields::is_word(nb::handle value, const char* word) {
  return nb::isinstance<nb::str>(value) && PyUnicode_CompareWithASCIIString(value.ptr(), word) == 0;
}

void Fields::refuse_choice(nb::handle value, const std::vector<const char*>& names) const {
  std::string listed;
  for (size_t i = 0; i < names.size(); ++i)
    listed += text(i == 0 ? "" : (i + 1 == names.size() ? " or " : ", "), '"', names[i], '"');
  refuse_value(value, listed);
}

void Fields::refuse_value(nb::handle value, const std::string& wanted) const {
  refuse("`", current(), "` is ", nb::repr(value).c_str(), ", but must be ", wanted, ".");
}

}  // namespace stretto::binding
