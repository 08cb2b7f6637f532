#include "server/config/flag_table.h"

namespace ballast::server {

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
      {"cpu_threads", Flag::CountOrZero{&options.cpu_threads},
       "For each CPU device. 0 divides the cores among them."},

      {"weights_root", Flag::Paths{&engine.weights.roots}, "Folders whose files clients may load."},
      {"preload", Flag::Paths{&options.preload},
       "Files to load before becoming ready, each PATH or PREFIX=PATH, under a weights root."},
      {"preload_devices", &options.preload_devices,
       "Where to preload. By default the first device."},
      {"store_dir", Flag::Path{&engine.weights.store_dir},
       "A folder in which weights outlive the server."},
      {"store_limit_bytes", &engine.weights.store_limit_bytes, "The most that the store may hold."},

      {"tls_cert", Flag::Path{&options.tls.certificate}, "The server's certificate chain, in PEM."},
      {"tls_key", Flag::Path{&options.tls.key}, "The certificate's private key, in PEM."},
      {"tls_client_ca", Flag::Path{&options.tls.client_ca},
       "Require client certificates from these CAs."},
      {"token_file", Flag::Path{&options.token_file},
       "Require bearer tokens. Each line is `compute TOKEN` or `manage TOKEN`."},
      {"reload_interval", &options.reload_interval, "How often TLS and token files are reread."},

      {"batching", &engine.run.batching,
       "Run waiting requests together, if they read the same weights."},
      {"graphs", &engine.run.graphs, "Record programs that repeat, and replay them."},
      {"fusion", &engine.run.fusion, "Compute neighbouring ops in one kernel, on a GPU."},
      {"prefix_sharing", &engine.pages.prefix_sharing,
       "Reuse the KV pages of a prefix that was computed before, under the same access token."},
      {"max_batch_tokens", Flag::CountOrZero{&engine.run.max_batch_tokens},
       "Tokens in a batch. A longer request is cut into slices, if its program allows. 0 means "
       "512, or for a small encoder up to 16384."},
      {"max_batch_time", &engine.run.max_batch_time,
       "The most that a request which cannot be sliced may be estimated to take."},

      {"client_share", &engine.client_share,
       "What one client may hold of the streams, workspaces and memory that the others leave. "
       "By default 75%, and more of a device on which it is alone."},
      {"max_connections", &limits.max_connections,
       "gRPC connections. Fewer if the process may not open that many files."},
      {"max_streams", &limits.max_streams, "Calls in progress, open streams included."},
      {"max_probe_streams", &limits.max_probe_streams, "Health and reflection calls in progress."},
      {"max_queue", &engine.run.max_queue, "Requests that wait for each device."},
      {"max_shared_bytes", &limits.max_shared_bytes,
       "Pinned memory shared with clients on a Unix socket."},
      {"max_inflight_bytes", &engine.max_inflight_bytes, "Host memory for all tensors in flight."},
      {"max_swap_bytes", Flag::SizeOrZero{&engine.pages.max_swap_bytes},
       "Host memory for the KV pages that each device has no room for. By default four times its "
       "budget, and for all devices at most a quarter of the host's memory."},
      {"max_request_bytes", &limits.max_request_bytes,
       "The tensors sent with one compute request."},
      {"max_message_bytes", &limits.max_message_bytes, "One gRPC message from a client."},
      {"max_header_bytes", &limits.max_header_bytes,
       "A request apart from its tensors, and so a program."},
      {"max_program_ops", &limits.max_program_ops, "Ops in a program."},
      {"max_programs", &engine.max_programs, "Stored programs. The least recently used goes."},
      {"max_plans", &engine.run.max_plans, "Plans, with their graphs, that each device keeps."},
      {"program_cache_bytes", &engine.run.program_cache_bytes,
       "Host memory for stored programs, with one device's graphs and plans of them."},
      {"max_models", &limits.max_models, "Programs published as models."},
      {"max_weights", &engine.weights.max_weights, "Weights on each device, resident or not."},
      {"max_private_weights", &engine.weights.private_limits.max_weights,
       "Private weights of one compute token, on each device."},
      {"max_private_bytes", &engine.weights.private_limits.max_bytes, "What they may take."},
      {"private_share", &engine.weights.private_limits.share,
       "Of each device's budget, for all compute tokens' private weights. By default 25%."},
      {"max_workspaces", &engine.max_workspaces, "Workspaces."},
      {"max_kept_tensors", &engine.max_kept_tensors, "Tensors that each workspace keeps."},

      {"workspace_idle_timeout", &engine.workspace_idle_timeout,
       "A workspace that is unused for this long is deleted."},
      {"room_timeout", &engine.weights.room_timeout,
       "How long a weight waits for device memory that running requests hold, and a step once "
       "--max_swap_bytes is reached."},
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
      {"device_timeout", &engine.run.device_timeout,
       "A device that leaves a call unanswered for this long has failed, and the server exits."},
      {"drain_timeout", &limits.drain_timeout, "How long calls may take to finish after SIGTERM."},

      {"log_level", &options.log_level,
       "debug, info, warning or error. debug logs failed requests."},
      {"flagfile", Flag::MoreFlags{}, "Read flags from a file, one a line."},
      {"version", &options.version, "Print the version."},
      {"help", &options.help, "Print this."},
  };
}

}  // namespace ballast::server
