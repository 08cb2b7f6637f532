// Leases, eviction and restoring.
#include <array>
#include <future>
#include <random>
#include <semaphore>
#include <thread>

#include "tests/engine/weights/weights_fixture.h"

namespace ballast::weights_test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

class CacheTest : public WeightsFixture {
 protected:
  // Starts leasing `names`, and returns when its first write has begun. That waits for `gate_`.
  std::future<std::string> StallRestoring(const Names& names) {
    backend().before_write = [this] {
      if (!stalled_.exchange(true)) {
        entered_.release();
        gate_.acquire();
      }
      return absl::OkStatus();
    };
    std::future<std::string> data = LeaseElsewhere(names);
    entered_.acquire();
    return data;
  }

  // Gives the data of the first, or the error.
  std::future<std::string> LeaseElsewhere(const Names& names) {
    return std::async(std::launch::async, [this, names] {
      const auto leases = Lease(names);
      return leases.ok() ? std::string(DataIn(leases->front())) : leases.status().ToString();
    });
  }

  std::atomic<bool> stalled_ = false;
  std::binary_semaphore entered_{0};
  std::binary_semaphore gate_{0};
};

TEST_F(CacheTest, SharedLeasesHoldNothingOnceTheirUsersAreDone) {
  ASSERT_OK(LoadEach({"a", "b", "c"}));
  const auto share = [&](const Names& names) {
    return cache().LeaseShared(names.front(), names, {}).value();
  };
  WeightCache::SharedLeases held = share({"a", "b"});
  EXPECT_EQ(share({"a", "b"}), held);
  EXPECT_EQ(cache().stats().hits, 4);
  EXPECT_FALSE(weights_->Evict({{"b"}}).ok());
  held = nullptr;

  share({"a", "b"});
  EXPECT_OK(weights_->Evict({{"b"}}));
  share({"a", "b"});
  ASSERT_OK(Upload("a", DataOf("new")));
  EXPECT_EQ(DataIn(share({"a", "b"})->front()), DataOf("new"));
  share({"c", "b"});
  ASSERT_OK(LoadEach({"d", "e"}));
  EXPECT_EQ(Listing(), "a (b) (c) d e");
}

TEST_F(CacheTest, ReplacingAPrivateWeightDropsOnlyTheLeasesThatHoldIt) {
  ASSERT_OK(LoadEach({"base"}));
  const auto put = [&](TokenId token, const std::string& name, const std::string& data) {
    const Caller caller = {.token = token};
    const auto upload =
        weights_->Upload({.name = name, .type = Bytes(1), .is_private = true}, caller);
    ASSERT_OK(upload);
    ASSERT_OK((*upload)->Append(BytesOf(data)));
    ASSERT_OK((*upload)->Commit(caller));
  };
  const auto share = [&](TokenId token, const std::string& name) {
    return cache().LeaseShared(name, Names{"base", name}, {.token = token}).value();
  };
  put(1, "a", "x");
  put(1, "b", "y");
  put(2, "a", "z");
  const std::array before = {share(1, "a"), share(1, "b"), share(2, "a")};

  put(1, "a", "w");
  EXPECT_EQ(DataIn(before[0]->back()), "x");
  EXPECT_EQ(DataIn(share(1, "a")->back()), "w");
  EXPECT_EQ(share(1, "b"), before[1]);
  EXPECT_EQ(share(2, "a"), before[2]);
  EXPECT_EQ(DataIn(before[2]->back()), "z");
  EXPECT_TRUE(FailsWith(cache().LeaseShared("a", Names{"base", "a"}, {}), Reason::kWeightNotFound));
}

TEST_F(CacheTest, WeightsOfSharedLeasesAreEvictedInTheOrderOfTheirLastUse) {
  ASSERT_OK(LoadEach({"a", "b", "c"}));
  for (const char* name : {"a", "b", "c", "a"})
    ASSERT_OK(cache().LeaseShared(name, Names{name}, {}));
  ASSERT_OK(LoadEach({"d"}));
  EXPECT_EQ(Listing(), "a (b) c d");
}

TEST_F(CacheTest, LeaseIsAllOrNothing) {
  ASSERT_OK(LoadEach({"a", "b"}));
  ASSERT_OK(weights_->Evict({{"b"}}));
  EXPECT_EQ(cache().TypeOf("b").value(), Bytes(kUnit));
  EXPECT_TRUE(FailsWith(cache().TypeOf("absent"), Reason::kWeightNotFound));
  EXPECT_EQ(SubjectOf(Lease({"a", "b", "absent"}).status()), "absent");
  EXPECT_EQ(Listing(), "a (b)");

  ASSERT_OK_AND_ASSIGN(const auto leases, Lease({"b", "a", "b"}));
  ASSERT_EQ(leases.size(), 3);
  EXPECT_TRUE(DataIn(leases[0]) == DataOf("b") && DataIn(leases[1]) == DataOf("a"));
  EXPECT_EQ(leases[0].residency(), leases[2].residency());
  EXPECT_EQ(weight_bytes(), 2 * kUnit);
}

TEST_F(CacheTest, LeasedWeightSurvivesReplacementAndDeletion) {
  ASSERT_OK(Upload("w", "old"));
  ASSERT_OK_AND_ASSIGN(auto old, Lease({"w"}));
  ASSERT_OK(Upload("w", "new"));
  ASSERT_OK_AND_ASSIGN(auto replaced, Lease({"w"}));
  ASSERT_OK(weights_->Delete({{"w"}}));
  EXPECT_EQ(DataIn(old[0]), "old");
  EXPECT_EQ(DataIn(replaced[0]), "new");
  EXPECT_NE(old[0].generation(), replaced[0].generation());
  old.clear();
  replaced.clear();
  EXPECT_EQ(weight_bytes(), 0);
}

TEST_F(CacheTest, LeastRecentlyUsedIsEvictedAndComesBackByItself) {
  ASSERT_OK(LoadEach({"a", "b", "c"}));
  const uint64_t residency = Lease({"b"}).value()[0].residency();
  const uint64_t generation = Get("b").generation;
  ASSERT_OK(Lease({"a", "c"}));
  ASSERT_OK(Upload("upload", DataOf("upload")));
  EXPECT_EQ(Listing(), "a (b) c upload");

  ASSERT_OK_AND_ASSIGN(const auto leases, Lease({"b"}));
  EXPECT_EQ(Listing(), "(a) b c upload");
  EXPECT_TRUE(DataIn(leases[0]) == DataOf("b"));
  EXPECT_EQ(leases[0].generation(), generation);
  EXPECT_NE(leases[0].residency(), residency);
  const CacheStats stats = cache().stats();
  EXPECT_EQ(Cat(stats.weights, " ", stats.hits, " ", stats.misses, " ", stats.evictions, " ",
                stats.loads),
            "4 3 1 2 5");
  EXPECT_GT(stats.load_seconds, 0);
}

TEST_F(CacheTest, WorkspacesShareTheBudgetAndEvictWeights) {
  ASSERT_OK(LoadEach({"a", "b", "c"}));
  EXPECT_TRUE(
      FailsWith(memories_[0].Allocate(MemoryKind::kWorkspaces, 4 * kUnit), Reason::kOverBudget));
  EXPECT_EQ(Listing(), "a b c");
  ASSERT_OK_AND_ASSIGN(const auto workspace,
                       memories_[0].Allocate(MemoryKind::kWorkspaces, 2 * kUnit));
  EXPECT_EQ(Listing(), "(a) (b) c");
  EXPECT_TRUE(FailsWith(Lease({"a", "c"}), Reason::kOverBudget, "workspaces 32.0 KiB"));
}

TEST_F(CacheTest, PinnedLeasedAndOnlyCopiesAreNeverEvicted) {
  options_.room_timeout = 10ms;
  ASSERT_OK(Restart());
  ASSERT_OK(LoadEach({"leased", "pinned"}));
  ASSERT_OK(Upload("only", DataOf("only")));
  ASSERT_OK(weights_->Pin({{"pinned"}}, {}));
  ASSERT_OK_AND_ASSIGN(auto leases, Lease({"leased"}));

  EXPECT_TRUE(FailsWith(Upload("more", DataOf("more")), Reason::kOverloaded, "in use"));
  EXPECT_TRUE(FailsWith(weights_->Evict({{"leased"}}), StatusCode::kFailedPrecondition, "in use"));
  leases.clear();
  EXPECT_TRUE(FailsWith(weights_->Evict({{"leased", "pinned"}}), StatusCode::kFailedPrecondition,
                        "is pinned"));
  EXPECT_TRUE(
      FailsWith(weights_->Evict({{"only"}}), StatusCode::kFailedPrecondition, "no other copy"));
  EXPECT_EQ(Listing(), "leased only pinned!");
}

TEST_F(CacheTest, PinAndPrefetchMakeResidentAllOrNothing) {
  ASSERT_OK(LoadEach({"a", "b", "c", "d"}));
  EXPECT_TRUE(FailsWith(weights_->Pin({.prefix = ""}, {}), Reason::kOverBudget));
  EXPECT_EQ(Listing(), "(a) b c d");
  EXPECT_EQ(weights_->Evict({.prefix = ""}).value(), 4);
  EXPECT_EQ(weights_->Pin({{"a", "b"}}, {}).value(), 2);
  EXPECT_EQ(weights_->Prefetch({{"c"}}, {}).value(), 1);
  EXPECT_EQ(Listing(), "a! b! c (d)");
  EXPECT_EQ(weights_->Unpin({{"a"}}).value(), 1);
  ASSERT_OK(weights_->Prefetch({{"c", "d"}}, {}));
  EXPECT_EQ(Listing(), "(a) b! c d");
}

TEST_F(CacheTest, SetThatCannotFitIsRefusedWithoutEvicting) {
  ASSERT_OK(LoadEach({"a", "b", "c", "d"}));
  EXPECT_TRUE(
      FailsWith(Lease({"a", "b", "c", "d"}), Reason::kOverBudget, "65536 bytes) of weights"));
  EXPECT_EQ(cache().stats().evictions, 1);
  ASSERT_OK(Lease({"a", "b", "c"}));
  EXPECT_EQ(Listing(), "a b c (d)");
}

TEST_F(CacheTest, ConcurrentMissesLoadOnceAndDoNotDelayHits) {
  ASSERT_OK(LoadEach({"cold", "hot"}));
  ASSERT_OK(weights_->Evict({{"cold"}}));
  std::vector<std::future<std::string>> misses;
  misses.push_back(StallRestoring({"cold"}));
  for (int i = 0; i < 8; ++i) misses.push_back(LeaseElsewhere({"cold"}));

  EXPECT_TRUE(Holds("hot", DataOf("hot")));
  EXPECT_TRUE(
      FailsWith(Lease({"cold"}, {.deadline = Clock::now()}), StatusCode::kDeadlineExceeded));
  gate_.release();
  for (auto& miss : misses) EXPECT_TRUE(miss.get() == DataOf("cold"));
  EXPECT_EQ(cache().stats().loads, 3);
}

TEST_F(CacheTest, ReplacementDuringARestoreWins) {
  ASSERT_OK(LoadEach({"w"}));
  ASSERT_OK(weights_->Evict({{"w"}}));
  ASSERT_OK_AND_ASSIGN(const auto upload, weights_->Upload({"w", Bytes(3)}, {}));
  ASSERT_OK(upload->Append(BytesOf("new")));
  std::future<std::string> data = StallRestoring({"w"});
  EXPECT_OK(upload->Commit({}));
  gate_.release();
  EXPECT_EQ(data.get(), "new");
  EXPECT_EQ(weight_bytes(), Get("w").resident_bytes);
}

TEST_F(CacheTest, MissWaitsForLeasesAndNewOnesCannotStarveIt) {
  options_.room_timeout = 1h;
  ASSERT_OK(Restart());
  ASSERT_OK(LoadEach({"cold", "a", "b", "pinned"}));
  ASSERT_OK(weights_->Pin({{"pinned"}}, {}));
  ASSERT_OK_AND_ASSIGN(auto leases, Lease({"a", "b"}));
  std::future<std::string> data = LeaseElsewhere({"cold"});
  while (Lease({"a"}, {.deadline = Clock::now()}).ok()) std::this_thread::yield();
  EXPECT_OK(Lease({"pinned"}));
  leases.clear();
  EXPECT_TRUE(data.get() == DataOf("cold"));
}

TEST_F(CacheTest, StalledUploadMakesNobodyWait) {
  options_.room_timeout = 1h;
  ASSERT_OK(Restart());
  ASSERT_OK(LoadEach({"w"}));
  ASSERT_OK_AND_ASSIGN(auto stalled, weights_->Upload({"stalled", Bytes(3 * kUnit)}, {}));
  EXPECT_TRUE(FailsWith(Lease({"w"}), Reason::kOverloaded, "in flight 48.0 KiB"));
  stalled.reset();
  EXPECT_OK(Lease({"w"}));
}

TEST_F(CacheTest, ChangedFileIsAnErrorEachTimeUntilItIsPutBack) {
  ASSERT_OK(LoadEach({"w"}));
  const std::string path = folder_ / "root/w";
  const std::string original = folder_.Read(path);
  const std::vector<std::function<void()>> changes = {
      [&] { fs::resize_file(path, original.size() / 2); },
      [&] { fs::remove(path); },
      [&] {  // One bit, with the same size and time.
        const fs::file_time_type time = fs::last_write_time(path);
        folder_.Write(
            path, original.substr(0, original.size() - 1) + static_cast<char>(original.back() ^ 1));
        fs::last_write_time(path, time);
      },
      [&] { folder_.Link(path, folder_.Write("outside", original)); },
  };
  for (const auto& change : changes) {
    change();
    ASSERT_OK(weights_->Evict({{"w"}}));
    EXPECT_TRUE(FailsWith(Lease({"w"}), Reason::kSourceChanged, path));
    EXPECT_TRUE(FailsWith(Read("w"), Reason::kSourceChanged));
    EXPECT_TRUE(FailsWith(weights_->Get("w", ""), Reason::kSourceChanged));
    EXPECT_EQ(Listing(), "");
    EXPECT_EQ(weight_bytes(), 0);

    fs::remove(path);
    folder_.Write(path, original);
    EXPECT_TRUE(Holds("w", DataOf("w")));
    EXPECT_EQ(Listing(), "w");
  }
}

TEST_F(CacheTest, WeightThatWasNeverResidentNeedsItsOwnBytesToo) {
  ASSERT_OK(Load({WriteModel("m", {"a", "b", "c", "d"})}));
  WriteModel("m", {"d", "c", "b", "a"});
  EXPECT_TRUE(FailsWith(Lease({"d"}), Reason::kSourceChanged, "other contents"));
  ASSERT_OK(Load({"m"}));
  EXPECT_TRUE(Holds("d", DataOf("d")));
}

TEST_F(CacheTest, ManyClientsUnderATightBudgetAlwaysGetTheRightBytes) {
  options_.store_dir = folder_ / "store";
  options_.room_timeout = 1h;
  budget_ = 5 * kUnit;  // A set of three, and one upload in flight.
  ASSERT_OK(Restart());
  const Names files = {"a", "b", "c", "d", "e", "f"};
  ASSERT_OK(LoadEach(files));
  const Names versions = {DataOf("0"), DataOf("1")};
  ASSERT_OK(Upload("w", versions[0]));

  const auto client = [&](int seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 100; ++i) {
      const Names names = {files[random() % files.size()], files[random() % files.size()], "w"};
      ASSERT_OK_AND_ASSIGN(const auto leases, Lease(names));
      std::this_thread::yield();
      ASSERT_TRUE(DataIn(leases[0]) == DataOf(names[0]) && DataIn(leases[1]) == DataOf(names[1]));
      ASSERT_TRUE(DataIn(leases[2]) == versions[0] || DataIn(leases[2]) == versions[1]);
      ASSERT_LE(weight_bytes(), memories_[0].capacity());
    }
  };
  std::vector<std::jthread> clients;
  for (int seed = 0; seed < 8; ++seed) clients.emplace_back(client, seed);
  for (int i = 0; i < 40; ++i) {
    EXPECT_OK(Upload("w", versions[i % 2]));
    weights_->Evict({{"w"}}).IgnoreError();  // It may be in use.
  }
  clients.clear();
  EXPECT_GT(cache().stats().evictions, 100);
}

}  // namespace
}  // namespace ballast::weights_test
