#include "engine/io/documents.h"

#include <algorithm>
#include <array>

#include "engine/base/text.h"

namespace ballast {
namespace {

constexpr int64_t kMaxDocumentBytes = int64_t{128} << 20;

constexpr auto kDocumentPatterns = std::to_array<std::string_view>({
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece*.model",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
});

constexpr std::string_view kTemplates = "additional_chat_templates";

// The modules of sentence-transformers have folders such as 1_Pooling, or any that modules.json
// names. Without that file, other folders may well be other models.
bool MayBeModule(const Roots& roots, const std::string& folder, const std::string& name,
                 bool has_modules) {
  if (!has_modules && name != "1_Pooling") return false;
  if (name.starts_with('.')) return false;
  const absl::Status config = roots.Locate(Cat(folder, name, "/config.json")).status();
  // A module that cannot be reached is an error, but a folder such as lost+found is not.
  return config.ok() || (absl::IsPermissionDenied(config) && MatchesPattern(name, "?_*"));
}

absl::StatusOr<std::vector<std::string>> FindDocuments(const Roots& roots,
                                                       const std::string& folder) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<std::string> entries, roots.List(folder));
  const bool has_modules = std::ranges::binary_search(entries, "modules.json");
  std::vector<std::string> names;
  for (const std::string& entry : entries) {
    const auto matches = [&](std::string_view pattern) { return MatchesPattern(entry, pattern); };
    if (std::ranges::any_of(kDocumentPatterns, matches)) {
      names.push_back(entry);
    } else if (entry == kTemplates) {
      BALLAST_ASSIGN_OR_RETURN(const auto templates, roots.List(folder + entry));
      for (const std::string& name : templates) {
        if (name.ends_with(".jinja")) names.push_back(Cat(entry, "/", name));
      }
    } else if (MayBeModule(roots, folder, entry, has_modules)) {
      names.push_back(entry + "/config.json");
    }
  }
  return names;
}

}  // namespace

absl::StatusOr<std::vector<ModelDocument>> ReadDocuments(const Roots& roots,
                                                         const std::string& folder) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<std::string> names, FindDocuments(roots, folder));
  std::vector<ModelDocument> documents;
  for (const std::string& name : names) {
    BALLAST_ASSIGN_OR_RETURN(const File file, roots.Open(folder + name));
    BALLAST_ASSIGN_OR_RETURN(const std::string data, file.ReadAll(kMaxDocumentBytes));
    documents.push_back({name, Unmarked(data)});
  }
  return documents;
}

}  // namespace ballast
