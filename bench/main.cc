// ballast_bench COMMAND [--name=value ...]: times the production kernels.
#include <cstdio>
#include <exception>
#include <span>
#include <string_view>

#include "bench/commands.h"
#include "bench/flags.h"

namespace ballast::bench {
namespace {

struct Command {
  const char* name;
  void (*run)(Flags&);
  const char* flags;
};

constexpr Command kCommands[] = {
    {"linear", BenchLinear,
     "[--formats=q4_k,f16] [--shapes=NxK,...] [--m=1,512] [--activations=f32] [--peer=CUDA0]"},
    {"experts", BenchExperts,
     "[--blocks=FORMAT:EXPERTSxUSEDxWIDTHxHIDDEN,...] [--m=1,512] [--peer=CUDA0]"},
    {"adapters", BenchAdapters, "[--cases=SEQUENCESxTOKENSxADAPTERSxRANK,...] [--dtype=bf16]"},
    {"attention", BenchAttention,
     "[--cases=BATCHxQUERIESxKEYS,...] [--dtype=f16] [--head_size=128] [--layout=paged|dense] "
     "[--peer=CUDA0]"},
    {"elementwise", BenchElementwise, "[--dtypes=f32,f16] [--shape=ROWSxCOLUMNS]"},
    {"product", BenchProduct, "[--dtype=f32] [--shapes=BATCHxMxNxK,...]"},
};

int Main(std::span<char* const> arguments) {
  const std::string_view name = arguments.size() > 1 ? arguments[1] : "";
  for (const Command& command : kCommands) {
    if (name != command.name) continue;
    Flags flags(arguments.subspan(2));
    command.run(flags);
    return 0;
  }
  const bool asked = name == "--help" || name == "-h";
  for (const Command& command : kCommands) {
    std::fprintf(asked ? stdout : stderr, "usage: ballast_bench %s %s\n", command.name,
                 command.flags);
  }
  return asked ? 0 : 2;
}

}  // namespace
}  // namespace ballast::bench

int main(int argc, char** argv) {
  try {
    return ballast::bench::Main({argv, static_cast<size_t>(argc)});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ballast_bench: %s\n", error.what());
    return 1;
  }
}
