// Binds the fields of an operation's structs by name and type.
//
// A feature lists each struct's fields once, in a function that takes a Fields. Run without arguments, that
// list describes the operation to Python, which derives the PyTorch operator's schema from it. Run with a
// call's dictionary, it fills the struct. A list must therefore name the same fields every time it runs.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "binding/tensors.hpp"
#include "stretto/attention_mods.hpp"
#include "stretto/operation.hpp"
#include "stretto/run.hpp"

namespace stretto::binding {

struct Field {
  std::string name;
  /// As in a PyTorch schema, such as "Tensor?" or "float[]".
  std::string type;
  /// These two are never released, so they need no interpreter at exit.
  nb::handle key;
  nb::handle default_value;
  bool is_output = false;
  bool may_be_quantized = false;
  bool is_program = false;
};

/// A field's name, which may be in two parts so that a nested struct can be listed under several prefixes.
struct FieldName {
  // NOLINTNEXTLINE(google-explicit-constructor): most names are one literal.
  FieldName(const char* first, const char* second = "") : first(first), second(second) {}

  const char* first;
  const char* second;
};

template <class Target>
struct Unwrapped {
  using Type = Target;
  static constexpr bool kIsOptional = false;
  static constexpr bool kIsList = false;
};
template <class Inner>
struct Unwrapped<std::optional<Inner>> {
  using Type = Inner;
  static constexpr bool kIsOptional = true;
  static constexpr bool kIsList = false;
};
template <class Inner>
struct Unwrapped<std::vector<Inner>> {
  using Type = Inner;
  static constexpr bool kIsOptional = false;
  static constexpr bool kIsList = true;
};

/// Each `target` may also be a std::optional or a std::vector of what its function names. A field that a call
/// leaves out keeps the struct's default, but a Matrix or MatrixStack must be given.
class Fields {
 public:
  /// Appends each field to `described`.
  explicit Fields(std::vector<Field>& described)
      : described_(&described), tensors_(TensorReader::Mode::Shapes) {}
  /// Reads each field from the dictionary `arguments`. `fields` is what the same list has described.
  Fields(std::span<const Field> fields, nb::handle arguments, TensorReader::Mode mode)
      : fields_(fields), arguments_(arguments), tensors_(mode) {}

  /// Binds a Matrix, a MatrixStack or a Tensor.
  template <class Target>
  void tensor(FieldName name, Target& target, const Form& form) {
    if (described_ != nullptr) {
      describe<Target>(name, "Tensor", Unwrapped<Target>::kIsList ? nb::object(nb::tuple()) : nb::none())
          .may_be_quantized = form.may_be_quantized;
      return;
    }
    const nb::handle value = next();
    if (!value && (Unwrapped<Target>::kIsOptional || Unwrapped<Target>::kIsList)) return;
    read(value ? value : Py_None, target, [&]<class View>(nb::handle tensor, View& view) {
      if constexpr (std::is_same_v<View, Matrix>) {
        view = tensors_.matrix(tensor, current(), form);
      } else if constexpr (std::is_same_v<View, Tensor>) {
        view = tensors_.strided(tensor, current(), form);
      } else {
        view = tensors_.stack(tensor, current(), form);
      }
    });
  }

  /// Binds a bool, an int, an int64_t, a double or a std::string.
  template <class Target>
  void option(FieldName name, Target& target) {
    if (described_ != nullptr) {
      describe<Target>(name, scalar_name<Target>(), nb::cast(target));
    } else if (const nb::handle value = next()) {
      read(value, target, [&](nb::handle each, auto& scalar) { read_scalar(each, scalar); });
    }
  }

  /// Binds an enumeration, which Python gives as one of the names in `choices`.
  template <class Target, class Table>
  void choice(FieldName name, Target& target, const Table& choices) {
    if (described_ != nullptr) {
      Field& field =
          describe<Target>(name, "str", Unwrapped<Target>::kIsList ? nb::object(nb::tuple()) : nb::none());
      for (const auto& [known, meaning] : choices) {
        if (is_default(target, meaning)) field.default_value = nb::str(known).release();
      }
    } else if (const nb::handle value = next()) {
      read(value, target, [&](nb::handle each, auto& chosen) {
        std::vector<const char*> names;
        for (const auto& [known, meaning] : choices) {
          if (!is_word(each, known)) continue;
          chosen = meaning;
          return;
        }
        for (const auto& entry : choices) names.push_back(entry.first);
        refuse_choice(each, names);
      });
    }
  }

  /// Binds a floating dtype, or a list of any dtypes, by PyTorch's names without "torch.".
  void dtype(FieldName name, DType& target);
  void dtypes(FieldName name, std::vector<DType>& target);
  /// Binds "fp8", "mxfp8" or "nvfp4".
  void format(FieldName name, Precision& target);
  /// Binds addresses, which Python gives as integers.
  void addresses(FieldName name, std::vector<void*>& target);
  /// Binds a program in the text form of program/parse.hpp.
  void program(FieldName name, Program& target);
  /// The same for one of attention's mods.
  void mod(FieldName name, std::optional<Mod>& target);
  /// Binds a program's operands as three fields. `operands` has a tensor or None for each. `operand_kinds`
  /// has a letter for each: `t` for a tensor, `r` for one that repeats, and `n` for the next of `numbers`.
  void operands(std::vector<Operand>& target);

  /// The fields that follow are written by the operation.
  void begin_outputs();
  /// Refuses arguments that no field has read.
  void end() const;

  [[nodiscard]] const TensorReader& tensors() const { return tensors_; }

 private:
  /// An optional or a list has no choice for a default.
  template <class Target, class Choice>
  static bool is_default(const Target& target, Choice choice) {
    if constexpr (std::is_enum_v<Target>) {
      return target == choice;
    } else {
      return false;
    }
  }

  template <class Target>
  static std::string suffix() {
    using Wrapper = Unwrapped<Target>;
    if constexpr (Wrapper::kIsOptional || Wrapper::kIsList) {
      return suffix<typename Wrapper::Type>() + (Wrapper::kIsList ? "[]" : "?");
    } else {
      return "";
    }
  }

  template <class Target>
  static const char* scalar_name() {
    using Wrapper = Unwrapped<Target>;
    if constexpr (Wrapper::kIsOptional || Wrapper::kIsList) {
      return scalar_name<typename Wrapper::Type>();
    } else if constexpr (std::is_integral_v<Target>) {
      return std::is_same_v<Target, bool> ? "bool" : "int";
    } else {
      return std::is_floating_point_v<Target> ? "float" : "str";
    }
  }

  template <class Target>
  Field& describe(FieldName name, const char* element, nb::object default_value) {
    return add(name, element + suffix<Target>(), std::move(default_value));
  }

  template <class Target, class ReadOne>
  void read(nb::handle value, Target& target, const ReadOne& read_one) {
    using Wrapper = Unwrapped<Target>;
    if constexpr (Wrapper::kIsOptional) {
      if (!value.is_none()) read(value, target.emplace(), read_one);
    } else if constexpr (Wrapper::kIsList) {
      const std::span<PyObject*> items = items_of(value);
      target.clear();
      target.reserve(items.size());
      for (const nb::handle item : items) {
        typename Wrapper::Type entry{};
        read(item, entry, read_one);
        target.push_back(std::move(entry));
      }
    } else {
      read_one(value, target);
    }
  }

  std::optional<std::string> source(FieldName name);
  Field& add(FieldName name, std::string type, nb::object default_value);
  /// The next field's value, or null if the call leaves it out.
  nb::handle next();
  [[nodiscard]] const char* current() const { return fields_[next_ - 1].name.c_str(); }
  [[nodiscard]] std::span<PyObject*> items_of(nb::handle sequence) const;

  static void read_scalar(nb::handle value, bool& target);
  void read_scalar(nb::handle value, int& target) const;
  void read_scalar(nb::handle value, int64_t& target) const;
  void read_scalar(nb::handle value, double& target) const;
  void read_scalar(nb::handle value, std::string& target) const;
  static bool is_word(nb::handle value, const char* word);
  [[noreturn]] void refuse_choice(nb::handle value, const std::vector<const char*>& names) const;
  [[noreturn]] void refuse_value(nb::handle value, const std::string& wanted) const;

  std::vector<Field>* described_ = nullptr;
  bool are_outputs_ = false;
  std::span<const Field> fields_;
  nb::handle arguments_;
  size_t next_ = 0;
  size_t found_ = 0;
  TensorReader tensors_;
};

}  // namespace stretto::binding
