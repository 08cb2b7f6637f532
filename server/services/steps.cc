#include "server/services/steps.h"

#include <future>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "server/services/loop.h"

namespace ballast::server {
namespace {

// Each step of each workspace counts as a request. Returns whether another reply is due.
absl::StatusOr<bool> SendStep(Call& call, uint64_t id, const wire::StepPlan& plan, Loop::Step step,
                              Clock::time_point start) {
  const auto owner = std::make_shared<const std::vector<wire::Outcome>>(std::move(step.outcomes));
  auto [header, data] = wire::Join(plan, *owner);
  header.set_id(id);
  header.set_continues(!step.is_last && !header.has_error());

  RpcMetrics& metrics = call.metrics();
  const Clock::time_point computed = Clock::now();
  for (const wire::Outcome& outcome : *owner) {
    if (outcome.reply) metrics.Observe(outcome.reply->timing);
    metrics.Observe(RequestPhase::kTotal, computed - start);
    metrics.Finished(outcome.status);
  }
  BALLAST_RETURN_IF_ERROR(call.WriteFrames(&header, data, framing::More::kMark, owner));
  metrics.Observe(RequestPhase::kSend, Clock::now() - computed);
  return header.continues();
}

Loop::Step RunOnlyStep(Engine& engine, std::vector<Request> requests) {
  Loop::Step step = {.is_last = true};
  for (absl::StatusOr<Reply>& reply : engine.RunTogether(std::exchange(requests, {}))) {
    step.outcomes.push_back(
        {.index = static_cast<int>(step.outcomes.size()), .status = reply.status()});
    if (reply.ok()) step.outcomes.back().reply = std::make_shared<const Reply>(*std::move(reply));
  }
  return step;
}

absl::Status AnswerLoop(Call& call, uint64_t id, const wire::StepPlan& plan, Loop& loop,
                        Clock::time_point start) {
  std::future<void> runner;
  try {
    runner = std::async(std::launch::async, &Loop::Run, &loop);
  } catch (const std::system_error&) {
    return Error(Reason::kOverloaded, "", "the system has no thread for a loop");
  }
  const absl::Cleanup stop = [&loop] { loop.Stop(); };  // Then the future waits for its thread.
  while (true) {
    if (call.is_retiring()) loop.WindDown();
    std::optional<Loop::Step> step = loop.Next(Caller::kPollInterval);
    // The client may use its workspaces as soon as it has the last reply. If the runner has ended
    // before that, it may have thrown.
    const bool is_last = step && step->is_last;
    if (runner.valid() && (is_last || runner.wait_for(Seconds(0)) == std::future_status::ready)) {
      runner.get();
    }
    if (!step) {
      BALLAST_RETURN_IF_ERROR(call.caller().Check());
      continue;
    }
    BALLAST_ASSIGN_OR_RETURN(const bool continues,
                             SendStep(call, id, plan, *std::move(step), start));
    if (!continues) return absl::OkStatus();
    start = Clock::now();
  }
}

}  // namespace

absl::Status AnswerSteps(Engine& engine, Call& call, uint64_t id, const wire::StepPlan& plan,
                         std::vector<Request> requests, Clock::time_point start) {
  for (const Request& request : requests) {
    if (!plan.rewinds || !request.position) continue;
    // If this fails, the step says why.
    engine.TruncateWorkspace(request.workspace, request.position, {}, request.caller).IgnoreError();
  }
  if (plan.steps == 1) {
    return SendStep(call, id, plan, RunOnlyStep(engine, std::move(requests)), start).status();
  }
  Loop loop(engine, plan, std::move(requests), call.caller().deadline);
  return AnswerLoop(call, id, plan, loop, start);
}

}  // namespace ballast::server
