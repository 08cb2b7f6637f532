#include "server/services/steps.h"

#include "server/wire/common.h"

namespace ballast::server {
namespace {

// Each step of each workspace counts as a request.
void CountSteps(const wire::Stepping::Replies& replies, Seconds total, RpcMetrics& metrics) {
  for (const absl::StatusOr<Reply>& reply : replies) {
    if (reply.ok()) metrics.Observe(reply->timing);
    metrics.Observe(RequestPhase::kTotal, total);
    metrics.Finished(reply.status());
  }
}

}  // namespace

absl::Status AnswerSteps(Engine& engine, Call& call, uint64_t id, wire::Stepping stepping,
                         Clock::time_point start) {
  while (true) {
    const auto replies =
        std::make_shared<const wire::Stepping::Replies>(engine.RunTogether(stepping.requests()));
    auto [header, data] = stepping.Join(*replies);
    const absl::Status advanced = stepping.Advance(*replies);
    const bool goes_on = !stepping.requests().empty() && !call.is_retiring();
    header.set_id(id);
    header.set_continues(!header.has_error() && (goes_on || !advanced.ok()));

    const Clock::time_point computed = Clock::now();
    CountSteps(*replies, computed - start, call.metrics());
    BALLAST_RETURN_IF_ERROR(call.WriteFrames(&header, data, framing::More::kMark, replies));
    start = Clock::now();
    call.metrics().Observe(RequestPhase::kSend, start - computed);
    if (!header.continues()) return absl::OkStatus();
    if (advanced.ok()) continue;

    v1::ReplyHeader refusal;
    refusal.set_id(id);
    *refusal.mutable_error() = wire::ToProto(advanced);
    call.metrics().Finished(advanced);
    return call.WriteFrames(&refusal, {}, framing::More::kMark);
  }
}

}  // namespace ballast::server
