#include "engine/base/lru_cache.h"

#include "gtest/gtest.h"

namespace ballast {
namespace {

using NumberCache = LruCache<int, int>;

constexpr int64_t kEntryBytes = NumberCache::kFirstBytes / 10;

// Uses keys [first, end) in turn, and returns how many were there.
int UseInTurn(NumberCache& cache, int first, int end) {
  int hits = 0;
  for (int key = first; key < end; ++key) {
    if (cache.Find(key) != nullptr) {
      ++hits;
    } else {
      cache.Insert(key, key, kEntryBytes);
    }
  }
  return hits;
}

TEST(LruCacheTest, WhatIsUsedOnceDoesNotMakeItGrow) {
  NumberCache cache(1000, 100 * kEntryBytes);
  UseInTurn(cache, 0, 500);
  EXPECT_EQ(UseInTurn(cache, 490, 500), 10);
  EXPECT_EQ(cache.Find(489), nullptr);
}

TEST(LruCacheTest, WhatIsUsedInTurnSoonStays) {
  NumberCache cache(1000, 100 * kEntryBytes);
  for (int round = 0; round < 4; ++round) UseInTurn(cache, 0, 64);
  EXPECT_EQ(UseInTurn(cache, 0, 64), 64);
}

TEST(LruCacheTest, ItNeverPassesItsBound) {
  NumberCache cache(1000, 25 * kEntryBytes);
  for (int round = 0; round < 8; ++round) UseInTurn(cache, 0, 64);
  EXPECT_EQ(UseInTurn(cache, 39, 64), 25);
  EXPECT_EQ(cache.Find(38), nullptr);
}

}  // namespace
}  // namespace ballast
