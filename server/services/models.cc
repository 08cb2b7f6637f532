#include "ballast/v1/models.pb.h"
#include "server/services/services.h"
#include "server/wire/common.h"
#include "server/wire/program.h"

namespace ballast::server {
namespace {

constexpr int kMaxPageSize = 1000;

v1::Model ToProto(const Model& model) {
  v1::Model proto;
  proto.set_name(model.name);
  for (const NamedValueType& input : model.inputs) *proto.add_inputs() = wire::ToProto(input);
  for (const NamedValueType& output : model.outputs) *proto.add_outputs() = wire::ToProto(output);
  return proto;
}

absl::StatusOr<v1::PublishModelResponse> PublishModel(ModelRegistry& models,
                                                      const v1::PublishModelRequest& request,
                                                      Call& call) {
  BALLAST_RETURN_IF_ERROR(wire::CheckName("the model's name", request.name()));
  BALLAST_ASSIGN_OR_RETURN(const auto program, wire::ToProgram(request.program(), call.limits()));
  BALLAST_ASSIGN_OR_RETURN(const auto model, models.Publish(request.name(), program));
  v1::PublishModelResponse response;
  *response.mutable_model() = ToProto(*model);
  return response;
}

absl::StatusOr<v1::UnpublishModelResponse> UnpublishModel(ModelRegistry& models,
                                                          const v1::UnpublishModelRequest& request,
                                                          Call& /*call*/) {
  BALLAST_RETURN_IF_ERROR(models.Unpublish(request.name()));
  return v1::UnpublishModelResponse();
}

// A page's token is the last name of the page before.
absl::StatusOr<v1::ListModelsResponse> ListModels(ModelRegistry& models,
                                                  const v1::ListModelsRequest& request,
                                                  Call& /*call*/) {
  const int asked = request.page_size();
  if (asked < 0) return InvalidArgument("the page size is ", asked);
  const int page_size = asked == 0 ? kMaxPageSize : std::min(asked, kMaxPageSize);
  v1::ListModelsResponse response;
  size_t bytes = 0;
  for (std::string last = request.page_token(); const auto model = models.PublishedAfter(last);) {
    if (response.models_size() == page_size || bytes >= framing::kFrameDataBytes) {
      response.set_next_page_token(last);
      break;
    }
    bytes += (*response.add_models() = ToProto(*model)).ByteSizeLong();
    last = model->name;
  }
  return response;
}

}  // namespace

Service ModelService(ModelRegistry& models) {
  return {"ballast.v1.ModelService",
          {
              {"PublishModel", Role::kManage, Unary(models, PublishModel)},
              {"UnpublishModel", Role::kManage, Unary(models, UnpublishModel)},
              {"ListModels", Role::kCompute, Unary(models, ListModels)},
          }};
}

}  // namespace ballast::server
