#include "server/config/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "server/config/flag_table.h"
#include "server/config/text_file.h"
#include "server/config/values.h"

namespace ballast::server {
namespace {

using List = std::vector<std::string>;

template <class T>
absl::Status Store(absl::StatusOr<T> value, T* target) {
  if (value.ok()) *target = *value;
  return value.status();
}

// Gives a flag the value in `text`.
struct Setter {
  std::string text;
  std::function<absl::Status(const std::string& path)> read_flags;

  absl::Status operator()(std::string* target) const { return Store<std::string>(text, target); }
  absl::Status operator()(Flag::Path path) const { return Store(ParsePath(text), path.value); }
  absl::Status operator()(bool* target) const { return Store(ParseBool(text), target); }
  absl::Status operator()(int64_t* target) const { return Store(ParseSize(text), target); }
  absl::Status operator()(Seconds* target) const { return Store(ParseTime(text), target); }
  absl::Status operator()(BudgetRequest* target) const { return Store(ParseBudget(text), target); }
  absl::Status operator()(Share* target) const { return Store(ParseShare(text), target); }
  absl::Status operator()(Level* target) const { return Store(ParseLevel(text), target); }
  absl::Status operator()(int* target) const { return Store(ParseCount(text, 1), target); }

  absl::Status operator()(Flag::CountOrZero count) const {
    return Store(ParseCount(text, 0), count.value);
  }

  absl::Status operator()(Flag::SizeOrZero size) const {
    BALLAST_ASSIGN_OR_RETURN(*size.value, Trim(text) == "0" ? 0 : ParseSize(text));
    return absl::OkStatus();
  }

  absl::Status operator()(List* target) const {
    for (const std::string& item : Items()) target->emplace_back(Trim(item));
    return absl::OkStatus();
  }

  absl::Status operator()(Flag::Paths paths) const {
    for (const std::string& item : Items()) {
      BALLAST_ASSIGN_OR_RETURN(paths.values->emplace_back(), ParsePath(Trim(item)));
    }
    return absl::OkStatus();
  }

  absl::Status operator()(Flag::MoreFlags /*target*/) const {
    if (!read_flags) return InvalidArgument("one flag file cannot name another");
    BALLAST_ASSIGN_OR_RETURN(const std::string path, ParsePath(text));
    return read_flags(path);
  }

  List Items() const { return absl::StrSplit(text, ',', absl::SkipWhitespace()); }
};

// A flag's default, or else what kind of value it takes.
struct Shown {
  std::string operator()(const std::string* text) const { return *text; }
  std::string operator()(Flag::Path /*path*/) const { return "PATH"; }
  std::string operator()(Flag::Paths /*paths*/) const { return "LIST"; }
  std::string operator()(const Share* /*share*/) const { return "PERCENT"; }
  std::string operator()(const List* /*list*/) const { return "LIST"; }
  std::string operator()(const bool* value) const { return *value ? "true" : ""; }
  std::string operator()(const int* count) const { return Cat(*count); }
  std::string operator()(Flag::CountOrZero count) const { return Cat(*count.value); }
  std::string operator()(const Seconds* time) const { return Cat(time->count(), "s"); }
  std::string operator()(const BudgetRequest* /*budget*/) const { return "SIZE"; }
  std::string operator()(Flag::SizeOrZero /*size*/) const { return "SIZE"; }
  std::string operator()(const Level* level) const { return Cat(NameOf(*level)); }
  std::string operator()(Flag::MoreFlags /*file*/) const { return "PATH"; }

  std::string operator()(const int64_t* bytes) const {
    constexpr std::array kUnits = {"", "KiB", "MiB", "GiB", "TiB"};
    int64_t amount = *bytes;
    size_t unit = 0;
    for (; amount % 1024 == 0 && unit + 1 < kUnits.size(); amount /= 1024) ++unit;
    return Cat(amount, kUnits[unit]);
  }
};

std::string WithUnderscores(std::string text) {
  std::ranges::replace(text, '-', '_');
  return text;
}

// Whether `value` runs on into a setting of the flag `name`, as when two flags share a line or an
// argument. A path may hold anything, so the second would be lost in silence.
bool RunsInto(const std::string& value, std::string_view name) {
  const std::string text = WithUnderscores(absl::AsciiStrToLower(value));
  for (size_t at = text.find(name); at != std::string::npos; at = text.find(name, at + 1)) {
    const std::string_view before = std::string_view(value).substr(0, at);
    const std::string_view after = std::string_view(value).substr(at + name.size());
    const bool assigned = Trim(after).starts_with('=');
    const bool dashed = before.ends_with("--") || before.ends_with(" -");
    const bool begins_word =
        !before.empty() && (absl::ascii_isspace(before.back()) || before.back() == ';' ||
                            before.back() == ',' || !absl::ascii_isprint(before.back()));
    const bool is_no_word = name.find('_') != std::string::npos;
    if (assigned && (dashed || begins_word || is_no_word)) return true;
    if ((after.starts_with(' ') || after.starts_with(':')) && (dashed || is_no_word)) return true;
  }
  return false;
}

// CLI11 knows each flag by one name, and would take the next argument for the value of `--name=`.
List ForCli11(std::span<const std::string> arguments) {
  List words;
  for (const std::string& argument : arguments) {
    if (!argument.starts_with("--")) {
      words.push_back(argument);
      continue;
    }
    const size_t equals = std::min(argument.find('='), argument.size());
    const std::string name = "--" + WithUnderscores(argument.substr(2, equals - 2));
    const bool empty = equals + 1 == argument.size();
    words.push_back(empty ? name : name + argument.substr(equals));
    if (empty) words.emplace_back();
  }
  std::ranges::reverse(words);
  return words;
}

// A flag file's `--name=value`, `--name value` or `name = value`.
std::string ToArgument(std::string_view line) {
  const size_t end = std::min(line.find_first_of("= "), line.size());
  std::string argument = Cat(line.starts_with('-') ? "" : "--", line.substr(0, end));
  std::string_view value = Trim(line.substr(end));
  if (value.empty()) return argument;
  if (value.starts_with('=')) value = Trim(value.substr(1));
  return Cat(argument, "=", Unquote(value));
}

// Applies flags in the order in which they stand.
class Parser {
 public:
  enum class Source : uint8_t { kCommandLine, kFile };

  Parser(Options& options, Source source) : options_(options), source_(source) {
    app_.set_help_flag();
    app_.allow_extras();
    for (const Flag& flag : flags_) {
      const std::string names = Cat(flag.name == "help" ? "-h,--" : "--", flag.name);
      CLI::Option* option = std::holds_alternative<bool*>(flag.target) ? app_.add_flag(names)
                                                                       : app_.add_option(names);
      option->trigger_on_parse()->each([this, &flag](const std::string& value) {
        status_.Update(InContext(Cat("--", flag.name), Apply(flag, value)));
      });
    }
  }

  absl::Status Parse(std::span<const std::string> arguments) {
    try {
      app_.parse(ForCli11(arguments));
    } catch (const CLI::ParseError& error) {
      status_.Update(InvalidArgument(error.what(), "; see --help"));
    }
    const List unknown = app_.remaining();
    if (unknown.empty()) return status_;
    return InvalidArgument(Quote(unknown.front()), " is not a flag; see --help");
  }

 private:
  absl::Status Apply(const Flag& flag, const std::string& value) {
    if (value.starts_with("--")) return InvalidArgument("no value comes before ", Quote(value));
    const auto runs_into = [&](const Flag& other) { return RunsInto(value, other.name); };
    if (value.find(" --") != std::string::npos || std::ranges::any_of(flags_, runs_into)) {
      return InvalidArgument(Quote(value), " runs on into another flag: give each its own ",
                             source_ == Source::kFile ? "line" : "argument");
    }
    Setter setter = {value};
    if (source_ == Source::kCommandLine) {
      setter.read_flags = [this](const std::string& path) { return ParseFile(path); };
    }
    return std::visit(setter, flag.target);
  }

  absl::Status ParseFile(const std::string& path) {
    BALLAST_ASSIGN_OR_RETURN(const std::vector<Line> lines, ReadLines(path));
    // As a failed write leaves it, and it may have been what asked for tokens.
    if (std::error_code no_size; std::filesystem::file_size(path, no_size) == 0) {
      return InvalidArgument(Quote(path), " is empty: if that is meant, put a comment in it");
    }
    Parser parser(options_, Source::kFile);
    for (const Line& line : lines) {
      BALLAST_RETURN_IF_ERROR(InContext(Cat(Quote(path), ", line ", line.number),
                                        parser.Parse(List{ToArgument(line.text)})));
    }
    return absl::OkStatus();
  }

  Options& options_;
  const Source source_;
  const std::vector<Flag> flags_ = FlagsOf(options_);
  CLI::App app_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Options> ParseFlags(std::span<const std::string> arguments) {
  Options options;
  BALLAST_RETURN_IF_ERROR(Parser(options, Parser::Source::kCommandLine).Parse(arguments));
  return options;
}

std::string Usage() {
  std::string usage =
      "Usage: ballastd [--flag=value ...]\n\n"
      "Keeps weights resident on GPUs, and computes with them for gRPC clients.\n"
      "Each flag is shown with its default. A LIST is comma-separated, or the flag is "
      "repeated.\n\n";
  Options defaults;
  for (const Flag& flag : FlagsOf(defaults)) {
    const std::string shown = std::visit(Shown{}, flag.target);
    usage += Cat("  --", flag.name, shown.empty() ? "" : "=", shown, "\n      ", flag.help, "\n");
  }
  return usage;
}

std::map<std::string, double> NumericFlags(Options options) {
  std::map<std::string, double> values;
  for (const Flag& flag : FlagsOf(options)) {
    const std::string name(flag.name);
    if (const auto* count = std::get_if<int*>(&flag.target)) values[name] = **count;
    if (const auto* count = std::get_if<Flag::CountOrZero>(&flag.target))
      values[name] = *count->value;
    if (const auto* size = std::get_if<int64_t*>(&flag.target)) {
      values[name] = static_cast<double>(**size);
    }
    if (const auto* share = std::get_if<Share*>(&flag.target)) values[name] = (*share)->fraction;
    if (const auto* time = std::get_if<Seconds*>(&flag.target)) values[name] = (*time)->count();
  }
  return values;
}

}  // namespace ballast::server
