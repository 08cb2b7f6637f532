#include <set>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/descriptor.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "server/services/services.h"

namespace ballast::server {
namespace {

using google::protobuf::DescriptorPool;
using google::protobuf::FileDescriptor;
using grpc::reflection::v1::ServerReflectionRequest;
using grpc::reflection::v1::ServerReflectionResponse;

constexpr const char* kName = "grpc.reflection.v1.ServerReflection";
constexpr const char* kOlderName = "grpc.reflection.v1alpha.ServerReflection";

// Adds `root` and all that it imports. False if there is no such file.
bool AddFiles(const FileDescriptor* root, ServerReflectionResponse& response) {
  if (root == nullptr) return false;
  std::set<const FileDescriptor*> seen = {root};
  for (std::vector<const FileDescriptor*> waiting = {root}; !waiting.empty();) {
    const FileDescriptor& file = *waiting.back();
    waiting.pop_back();
    google::protobuf::FileDescriptorProto proto;
    file.CopyTo(&proto);
    file.CopyJsonNameTo(&proto);
    response.mutable_file_descriptor_response()->add_file_descriptor_proto(
        proto.SerializeAsString());
    for (int i = 0; i < file.dependency_count(); ++i) {
      if (seen.insert(file.dependency(i)).second) waiting.push_back(file.dependency(i));
    }
  }
  return true;
}

// False if what was asked for does not exist.
bool Find(const std::vector<std::string>& services, const ServerReflectionRequest& request,
          ServerReflectionResponse& response) {
  const DescriptorPool& pool = *DescriptorPool::generated_pool();
  switch (request.message_request_case()) {
    case ServerReflectionRequest::kListServices:
      for (const std::string& name : services) {
        response.mutable_list_services_response()->add_service()->set_name(name);
      }
      return true;
    case ServerReflectionRequest::kFileByFilename:
      return AddFiles(pool.FindFileByName(request.file_by_filename()), response);
    case ServerReflectionRequest::kFileContainingSymbol:
      return AddFiles(pool.FindFileContainingSymbol(request.file_containing_symbol()), response);
    case ServerReflectionRequest::kAllExtensionNumbersOfType:  // No message here has any.
      response.mutable_all_extension_numbers_response()->set_base_type_name(
          request.all_extension_numbers_of_type());
      return pool.FindMessageTypeByName(request.all_extension_numbers_of_type()) != nullptr;
    default:
      return false;
  }
}

absl::Status Reflect(const std::vector<std::string>& services, Call& call) {
  for (ServerReflectionRequest request;;) {
    BALLAST_ASSIGN_OR_RETURN(const bool read, call.Read(request, Wait::kForRequest));
    if (!read) return absl::OkStatus();
    ServerReflectionResponse response;
    response.set_valid_host(request.host());
    *response.mutable_original_request() = request;
    if (!Find(services, request, response)) {
      response.mutable_error_response()->set_error_code(
          static_cast<int>(absl::StatusCode::kNotFound));
      response.mutable_error_response()->set_error_message("not found");
    }
    BALLAST_RETURN_IF_ERROR(call.Write(response));
  }
}

}  // namespace

std::vector<Service> ReflectionServices(std::vector<std::string> names) {
  names.emplace_back(kName);
  const Method method{"ServerReflectionInfo", Role::kAnyone, std::bind_front(Reflect, names)};
  return {{kName, {method}}, {kOlderName, {method}}};
}

}  // namespace ballast::server
