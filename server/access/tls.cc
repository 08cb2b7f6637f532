#include "server/access/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <cstring>
#include <memory>
#include <utility>

#include "engine/base/status.h"
#include "server/config/text_file.h"

namespace ballast::server {
namespace {

absl::Status Unusable(std::string_view flag, const std::string& path) {
  const auto code = ERR_get_error();
  const char* reason =
      ERR_SYSTEM_ERROR(code) ? std::strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
  ERR_clear_error();
  return InvalidArgument(flag, " ", Quote(path), " is not a usable, unencrypted PEM file: ",
                         reason != nullptr ? reason : "unknown error");
}

absl::StatusOr<std::string> ReadAuthorities(const std::string& path) {
  BALLAST_ASSIGN_OR_RETURN(std::string contents, ReadSmallFile(path));
  const std::unique_ptr<X509_STORE, decltype(&X509_STORE_free)> store(X509_STORE_new(),
                                                                      X509_STORE_free);
  if (X509_STORE_load_locations(store.get(), path.c_str(), nullptr) != 1) {
    return Unusable("the file", path);
  }
  return contents;
}

}  // namespace

absl::Status CheckTlsFiles(const TlsFiles& files) {
  if (files.certificate.empty() && files.key.empty() && files.client_ca.empty()) {
    return absl::OkStatus();
  }
  if (files.certificate.empty() || files.key.empty()) {
    return InvalidArgument("TLS needs both --tls_cert and --tls_key");
  }
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_server_method()),
                                                                  SSL_CTX_free);
  // Or an encrypted key would ask the terminal for its password.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  if (SSL_CTX_use_PrivateKey_file(context.get(), files.key.c_str(), SSL_FILETYPE_PEM) != 1) {
    return Unusable("--tls_key", files.key);
  }
  if (SSL_CTX_use_certificate_chain_file(context.get(), files.certificate.c_str()) != 1) {
    return Unusable("--tls_cert", files.certificate);
  }
  if (SSL_CTX_check_private_key(context.get()) != 1) {
    ERR_clear_error();
    return InvalidArgument("--tls_key ", Quote(files.key), " is not the key of --tls_cert ",
                           Quote(files.certificate));
  }
  return absl::OkStatus();
}

Reloaded ClientAuthorities::Reload() {
  if (path_.empty()) return {};
  const absl::StatusOr<std::string> read = ReadAuthorities(path_);
  const std::string before = std::exchange(contents_, read.value_or(""));
  return {.changed = contents_ != before, .fault = InContext("--tls_client_ca", read.status())};
}

}  // namespace ballast::server
