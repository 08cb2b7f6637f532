// The settings of an op, by name. In a statement they are the fields of its message in
// proto/ballast/v1/program.proto: a bool or an enum is a whole number, a field of an inner message
// is named "outer.inner", and a field that is not set is absent.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/ops.h"

namespace ballast {

using Instructions = std::vector<kernels::Instruction>;

class Attributes {
 public:
  using Value = std::variant<int64_t, double, std::string, std::vector<int64_t>, Instructions>;
  using Entry = std::pair<std::string, Value>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}

  void Set(std::string_view name, Value value);
  bool Has(std::string_view name) const { return Find(name) != nullptr; }

  int64_t Whole(std::string_view name, int64_t if_absent = 0) const;
  double Real(std::string_view name, double if_absent = 0) const;
  // These are empty if absent.
  const std::string& Text(std::string_view name) const;
  const std::vector<int64_t>& List(std::string_view name) const;
  const Instructions& Code(std::string_view name) const;

  template <class Enum>
  Enum Choice(std::string_view name, Enum if_absent = {}) const {
    return static_cast<Enum>(Whole(name, static_cast<int64_t>(if_absent)));
  }

  std::vector<Entry>& entries() { return entries_; }
  int64_t heap_bytes() const;

  // Exact: attributes that print alike are alike, to the sign of a zero.
  std::string ToString() const;

  bool operator==(const Attributes&) const = default;

 private:
  const Value* Find(std::string_view name) const;
  template <class T>
  const T& Get(std::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace ballast
