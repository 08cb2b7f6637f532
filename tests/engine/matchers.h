// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "engine/base/status.h"

#define ASSERT_OK(...) ASSERT_EQ(::ballast::StatusOf(__VA_ARGS__), absl::OkStatus())
#define EXPECT_OK(...) EXPECT_EQ(::ballast::StatusOf(__VA_ARGS__), absl::OkStatus())

#define ASSERT_OK_AND_ASSIGN(target, ...)               \
  auto BALLAST_JOIN(result_, __LINE__) = (__VA_ARGS__); \
  ASSERT_OK(BALLAST_JOIN(result_, __LINE__));           \
  target = *std::move(BALLAST_JOIN(result_, __LINE__))

namespace ballast {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// EXPECT_TRUE(FailsWith(result, code or reason, "part of the message")).
template <class Result, class Kind>
::testing::AssertionResult FailsWith(const Result& result, Kind kind,
                                     const std::string& text = "") {
  const absl::Status status = StatusOf(result);
  bool matches = std::string(status.message()).find(text) != std::string::npos;
  if constexpr (std::is_same_v<Kind, Reason>) {
    matches = matches && ReasonOf(status) == kind;
  } else {
    matches = matches && status.code() == kind;
  }
  return ::testing::AssertionResult(matches) << "the status is " << status;
}

}  // namespace ballast
