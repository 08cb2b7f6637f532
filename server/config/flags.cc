#include "server/config/flags.h"

#include <algorithm>
#include <array>
#include <variant>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "server/config/text.h"

namespace ballast::server {
namespace {

constexpr std::array<std::string_view, 4> kLevels = {"debug", "info", "warning", "error"};
constexpr int kLargestCount = 1 << 28;  // Sums of a few still fit an int.

using List = std::vector<std::string>;
struct FlagFile {};
struct CountOrZero {
  int* value;
};

struct Flag {
  std::string_view name;
  // An int is a count, and an int64_t a size.
  std::variant<std::string*, List*, bool*, int*, CountOrZero, int64_t*, Seconds*, BudgetRequest*,
               Level*, FlagFile>
      target;
  std::string_view help;
};

std::vector<Flag> FlagsOf(Options& options) {
  EngineOptions& engine = options.engine;
  Limits& limits = options.limits;
  return {
      {"listen", &options.listen, "Where to serve gRPC: HOST:PORT or unix:PATH. Port 0 picks one."},
      {"metrics_listen", &options.metrics_listen,
       "Where to serve /metrics, /healthz and /readyz over plain HTTP. Empty: nowhere."},
      {"devices", &options.devices, "auto, cuda, cpu, or a list such as cuda:0,cuda:1."},
      {"memory_budget", &options.memory_budget,
       "For each device. By default 90% of what is free on a GPU, and 50% for the CPU."},
      {"cpu_threads", CountOrZero{&options.cpu_threads},
       "For each CPU device. 0 divides the cores among them."},

      {"weights_root", &engine.weights.roots, "Folders whose files clients may load."},
      {"preload", &options.preload,
       "Files to load before becoming ready, each PATH or PREFIX=PATH, under a weights root."},
      {"preload_devices", &options.preload_devices,
       "Where to preload. By default the first device."},
      {"store_dir", &engine.weights.store_dir, "A folder in which weights outlive the server."},
      {"store_limit_bytes", &engine.weights.store_limit_bytes, "The most that the store may hold."},

      {"tls_cert", &options.tls.certificate, "The server's certificate chain, in PEM."},
      {"tls_key", &options.tls.key, "The certificate's private key, in PEM."},
      {"tls_client_ca", &options.tls.client_ca, "Require client certificates from these CAs."},
      {"token_file", &options.token_file,
       "Require bearer tokens. Each line is `compute TOKEN` or `manage TOKEN`."},
      {"reload_interval", &options.reload_interval, "How often TLS and token files are reread."},

      {"batching", &engine.run.batching, "Run waiting requests for the same program together."},
      {"graphs", &engine.run.graphs, "Record programs that repeat, and replay them."},
      {"fusion", &engine.run.fusion, "Compute neighbouring ops in one kernel, on a GPU."},
      {"max_batch_tokens", &engine.run.max_batch_tokens,
       "Tokens in a batch. A longer request is cut into slices, if its program allows."},

      {"max_batch_time", &engine.run.max_batch_time,
       "The most that a request which cannot be sliced may be estimated to take."},

      {"max_streams", &limits.max_streams, "Calls in progress, open streams included."},
      {"max_probe_streams", &limits.max_probe_streams, "Health and reflection calls in progress."},
      {"max_queue", &engine.run.max_queue, "Requests that wait for each device."},
      {"max_inflight_bytes", &engine.max_inflight_bytes, "Host memory for all tensors in flight."},
      {"max_request_bytes", &limits.max_request_bytes,
       "The tensors sent with one compute request."},
      {"max_message_bytes", &limits.max_message_bytes, "One gRPC message from a client."},
      {"max_header_bytes", &limits.max_header_bytes,
       "A request apart from its tensors, and so a program."},
      {"max_program_ops", &limits.max_program_ops, "Ops in a program."},
      {"max_programs", &engine.max_programs, "Stored programs. The least recently used goes."},
      {"max_plans", &engine.run.max_plans, "Plans, with their graphs, that each device keeps."},
      {"max_models", &limits.max_models, "Programs published as models."},
      {"max_weights", &engine.weights.max_weights, "Weights on each device, resident or not."},
      {"max_workspaces", &engine.max_workspaces, "Workspaces."},
      {"max_kept_tensors", &engine.max_kept_tensors, "Tensors that each workspace keeps."},

      {"workspace_idle_timeout", &engine.workspace_idle_timeout,
       "A workspace that is unused for this long is deleted."},
      {"room_timeout", &engine.weights.room_timeout,
       "How long a weight waits for device memory that running requests hold."},
      {"early_run_bytes", &limits.early_run.least_bytes,
       "A request whose one input is this large starts to run while it is still being received."},
      {"early_run_timeout", &limits.early_run.patience,
       "How long such a run waits for data, in all, before it is put off until the data is whole."},
      {"stall_timeout", &limits.stall_timeout,
       "How long a client in the middle of a request may take over one message, or over 64 KiB."},
      {"stream_idle_timeout", &limits.stream_idle_timeout,
       "A stream ends after this long without a request."},
      {"max_stream_age", &limits.max_stream_age, "An older stream ends after its current request."},
      {"connection_idle_timeout", &limits.connection_idle_timeout,
       "A connection closes after this long without a call."},
      {"keepalive_interval", &limits.keepalive_interval,
       "A silent client is pinged this often, and dropped if it does not answer in as long again."},
      {"min_ping_interval", &limits.min_ping_interval,
       "A client that keeps pinging more often than this is dropped."},
      {"drain_timeout", &limits.drain_timeout, "How long calls may take to finish after SIGTERM."},

      {"log_level", &options.log_level,
       "debug, info, warning or error. debug logs failed requests."},
      {"flagfile", FlagFile{}, "Read flags from a file, one a line."},
      {"version", &options.version, "Print the version."},
      {"help", &options.help, "Print this."},
  };
}

template <class T>
absl::Status Store(absl::StatusOr<T> value, T* target) {
  if (value.ok()) *target = *value;
  return value.status();
}

// Gives a flag the value in `text`.
struct Setter {
  std::string text;

  absl::Status operator()(std::string* target) const { return Store<std::string>(text, target); }
  absl::Status operator()(bool* target) const { return Store(ParseBool(text), target); }
  absl::Status operator()(int64_t* target) const { return Store(ParseSize(text), target); }
  absl::Status operator()(Seconds* target) const { return Store(ParseTime(text), target); }
  absl::Status operator()(BudgetRequest* target) const { return Store(ParseBudget(text), target); }
  absl::Status operator()(int* target) const { return Store(Count(1), target); }
  absl::Status operator()(CountOrZero target) const { return Store(Count(0), target.value); }

  absl::Status operator()(List* target) const {
    const List items = absl::StrSplit(text, ',', absl::SkipWhitespace());
    for (const std::string& item : items) target->emplace_back(Trim(item));
    return absl::OkStatus();
  }

  absl::Status operator()(Level* target) const {
    const auto* level = std::ranges::find(kLevels, absl::AsciiStrToLower(text));
    if (level == kLevels.end()) return InvalidArgument(Quote(text), " is not a level");
    return Store<Level>(static_cast<Level>(level - kLevels.begin()), target);
  }

  absl::Status operator()(FlagFile /*target*/) const {
    return InvalidArgument("one flag file cannot name another");
  }

  absl::StatusOr<int> Count(int least) const {
    int count = 0;
    if (absl::SimpleAtoi(text, &count) && count >= least && count <= kLargestCount) return count;
    return InvalidArgument(Quote(text), " is not a whole number from ", least, " to ",
                           kLargestCount);
  }
};

// A flag's default, or else what kind of value it takes.
struct Shown {
  std::string operator()(const std::string* text) const { return text->empty() ? "PATH" : *text; }
  std::string operator()(const List* /*list*/) const { return "LIST"; }
  std::string operator()(const bool* value) const { return *value ? "true" : ""; }
  std::string operator()(const int* count) const { return Cat(*count); }
  std::string operator()(CountOrZero count) const { return Cat(*count.value); }
  std::string operator()(const Seconds* time) const { return Cat(time->count(), "s"); }
  std::string operator()(const BudgetRequest* /*budget*/) const { return "SIZE"; }
  std::string operator()(const Level* level) const { return Cat(kLevels[size_t(*level)]); }
  std::string operator()(FlagFile /*file*/) const { return "PATH"; }

  std::string operator()(const int64_t* bytes) const {
    constexpr std::array kUnits = {"", "KiB", "MiB", "GiB", "TiB"};
    int64_t amount = *bytes;
    size_t unit = 0;
    for (; amount % 1024 == 0 && unit + 1 < kUnits.size(); amount /= 1024) ++unit;
    return Cat(amount, kUnits[unit]);
  }
};

class Parser {
 public:
  explicit Parser(Options& options) : flags_(FlagsOf(options)) {}

  absl::Status ParseArguments(std::span<const std::string> arguments) const {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const std::string& argument = arguments[i];
      if (!argument.starts_with('-')) {
        return InvalidArgument(Quote(argument), " is not a flag, which looks like --name=value");
      }
      const size_t equals = argument.find('=');
      BALLAST_ASSIGN_OR_RETURN(Setting setting, Find(argument.substr(0, equals)));
      if (equals != std::string::npos) {
        setting.value = argument.substr(equals + 1);
      } else if (!setting.is_switch() && i + 1 < arguments.size() &&
                 !arguments[i + 1].starts_with("--")) {
        setting.value = arguments[++i];
      }
      const bool file = std::holds_alternative<FlagFile>(setting.flag->target) && setting.value;
      BALLAST_RETURN_IF_ERROR(file ? ParseFile(*setting.value) : setting.Apply());
    }
    return absl::OkStatus();
  }

 private:
  struct Setting {
    const Flag* flag;
    std::optional<std::string> value;

    bool is_switch() const { return std::holds_alternative<bool*>(flag->target); }

    absl::Status Apply() const {
      if (!value && !is_switch()) return InvalidArgument("--", flag->name, " needs a value");
      return InContext(Cat("--", flag->name),
                       std::visit(Setter{value.value_or("true")}, flag->target));
    }
  };

  // `spelling` may have hyphens for underscores, and any number of them in front.
  absl::StatusOr<Setting> Find(const std::string& spelling) const {
    std::string name = spelling.substr(std::min(spelling.find_first_not_of('-'), spelling.size()));
    std::ranges::replace(name, '-', '_');
    const auto flag = std::ranges::find(flags_, name == "h" ? "help" : name, &Flag::name);
    if (flag != flags_.end()) return Setting{&*flag};
    return InvalidArgument("there is no flag ", Quote(spelling), "; see --help");
  }

  // `--name=value`, `--name value` or `name = value`.
  absl::Status ParseLine(const std::string& line) const {
    const size_t end = line.find_first_of("= ");
    BALLAST_ASSIGN_OR_RETURN(Setting setting, Find(line.substr(0, end)));
    if (end != std::string::npos) {
      std::string_view value = Trim(std::string_view(line).substr(end));
      if (value.starts_with('=')) value = Trim(value.substr(1));
      setting.value = Unquote(value);
    }
    return setting.Apply();
  }

  absl::Status ParseFile(const std::string& path) const {
    BALLAST_ASSIGN_OR_RETURN(const std::vector<Line> lines, ReadLines(path));
    for (const Line& line : lines) {
      BALLAST_RETURN_IF_ERROR(
          InContext(Cat(Quote(path), ", line ", line.number), ParseLine(line.text)));
    }
    return absl::OkStatus();
  }

  std::vector<Flag> flags_;
};

}  // namespace

absl::StatusOr<Options> ParseFlags(std::span<const std::string> arguments) {
  Options options;
  BALLAST_RETURN_IF_ERROR(Parser(options).ParseArguments(arguments));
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
    if (const auto* size = std::get_if<int64_t*>(&flag.target)) {
      values[name] = static_cast<double>(**size);
    }
    if (const auto* time = std::get_if<Seconds*>(&flag.target)) values[name] = (*time)->count();
  }
  return values;
}

}  // namespace ballast::server
