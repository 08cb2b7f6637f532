// A weight's Conversion, as the journal has it.
#pragma once

#include <memory>

#include "engine/io/conversion.h"
#include "engine/io/json.h"

namespace ballast {

Json ConversionToJson(const Conversion& conversion);

// Null if a field has a value that this server does not know. Throws Json::exception for a missing
// or mistyped one.
std::shared_ptr<const Conversion> ConversionFromJson(const Json& json);

}  // namespace ballast
