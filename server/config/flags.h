// The command line. One table gives the parser, --help and the limits in the server's info.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/backends/open.h"
#include "engine/base/log.h"
#include "engine/engine.h"
#include "server/access/tls.h"
#include "server/config/limits.h"

namespace ballast::server {

struct Options {
  std::string listen = "127.0.0.1:50051";
  std::string metrics_listen = "127.0.0.1:9051";
  std::string devices = "auto";
  BudgetRequest memory_budget;
  int cpu_threads = 0;
  std::vector<std::string> preload;
  std::vector<std::string> preload_devices;
  EngineOptions engine;
  Limits limits;
  TlsFiles tls;
  std::string token_file;
  Seconds reload_interval{5};
  Level log_level = Level::kInfo;
  bool help = false;
  bool version = false;
};

// `arguments` are those after the program's name.
absl::StatusOr<Options> ParseFlags(std::span<const std::string> arguments);

std::string Usage();

// The numeric flags by name: sizes in bytes, times in seconds, shares as fractions.
std::map<std::string, double> NumericFlags(Options options);

}  // namespace ballast::server
