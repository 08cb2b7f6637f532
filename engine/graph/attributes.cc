#include "engine/graph/attributes.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"

namespace ballast {
namespace {

std::string Print(int64_t whole) { return Cat(whole); }
std::string Print(double real) { return absl::StrFormat("%.17g", real); }
std::string Print(const std::string& text) { return Cat("'", absl::CEscape(text), "'"); }

std::string Print(const kernels::Instruction& step) {
  const std::string operands =
      step.function != kernels::Function::kConstant
          ? absl::StrJoin(step.operands.begin(),
                          step.operands.begin() + kernels::Arity(step.function), " ",
                          [](std::string* text, int operand) { *text += Cat("r", operand); })
      : step.integer ? Print(step.whole)
                     : Print(step.real);
  return Cat(Info(step.dtype).name, step.integer ? " whole" : " real",
             static_cast<int>(step.function), "(", operands, ")");
}

template <class T>
std::string Print(const std::vector<T>& items) {
  const auto append = [](std::string* text, const T& item) { *text += Print(item); };
  return Cat("[", absl::StrJoin(items, ",", append), "]");
}

}  // namespace

const Attributes::Value* Attributes::Find(std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  return found == entries_.end() ? nullptr : &found->second;
}

template <class T>
const T& Attributes::Get(std::string_view name) const {
  static const T empty;
  const T* value = std::get_if<T>(Find(name));
  return value != nullptr ? *value : empty;
}

void Attributes::Set(std::string_view name, Value value) {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found == entries_.end()) {
    entries_.emplace_back(name, std::move(value));
  } else {
    found->second = std::move(value);
  }
}

int64_t Attributes::Whole(std::string_view name, int64_t if_absent) const {
  const auto* value = std::get_if<int64_t>(Find(name));
  return value != nullptr ? *value : if_absent;
}

double Attributes::Real(std::string_view name, double if_absent) const {
  const auto* value = std::get_if<double>(Find(name));
  return value != nullptr ? *value : if_absent;
}

const std::string& Attributes::Text(std::string_view name) const { return Get<std::string>(name); }

const std::vector<int64_t>& Attributes::List(std::string_view name) const {
  return Get<std::vector<int64_t>>(name);
}

const Instructions& Attributes::Code(std::string_view name) const {
  return Get<Instructions>(name);
}

int64_t Attributes::heap_bytes() const {
  size_t bytes = entries_.capacity() * sizeof(Entry);
  for (const auto& [name, value] : entries_) {
    std::visit(
        [&](const auto& items) {
          if constexpr (requires { items.size(); }) bytes += items.size() * sizeof(items[0]);
        },
        value);
  }
  return static_cast<int64_t>(bytes);
}

std::string Attributes::ToString() const {
  return absl::StrJoin(entries_, " ", [](std::string* text, const Entry& entry) {
    *text += Cat(entry.first, "=",
                 std::visit([](const auto& value) { return Print(value); }, entry.second));
  });
}

}  // namespace ballast
