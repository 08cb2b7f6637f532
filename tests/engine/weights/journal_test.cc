// Damage to the journal never brings an old weight back, and a crash stops nothing.
#include <random>

#include "tests/engine/weights/store_fixture.h"

namespace ballast::weights_test {
namespace {

namespace fs = std::filesystem;

class JournalTest : public StoreTest {
 protected:
  // The bytes of each replaced or deleted weight are still on the disk, so they could come back.
  void WriteHistory() {
    ASSERT_OK(Upload("bystander", "old"));
    ASSERT_OK(Upload("replaced", "old"));
    ASSERT_OK(Upload("deleted", "old"));
    ASSERT_OK(Load({WriteVersion("base", "old")}));
    history_ = folder_.Read(kJournal).size();
    ASSERT_OK(Upload("replaced", "new"));
    ASSERT_OK(weights_->Delete({{"deleted"}}));
    ASSERT_OK(Load({.path = WriteVersion("tuned", "new"), .replace = true}));
    Stop();
    journal_ = folder_.Read(kJournal);
    fs::copy(folder_ / "store", folder_ / "saved", fs::copy_options::recursive);
  }

  std::string WriteVersion(const std::string& file, const std::string& data) const {
    const Gguf model = Gguf().Tensor("a", Gguf::kI8, {3}, data).Tensor("b", Gguf::kI8, {3}, data);
    return folder_.Write("root/" + file, model.Bytes());
  }

  void StartWith(const std::string& journal) {
    Stop();
    fs::remove_all(folder_ / "store");
    fs::copy(folder_ / "saved", folder_ / "store", fs::copy_options::recursive);
    folder_.Write(kJournal, journal);
    RestartLogging();
  }

  // Of "replaced", "deleted", "a" and "b", with "-" for one that fails.
  std::string Served() {
    std::string served;
    for (const char* name : {"replaced", "deleted", "a", "b"}) {
      served += Read(name).value_or("-") + " ";
    }
    return served;
  }

  size_t history_ = 0;  // The length of the journal before its replacements.
  std::string journal_;
};

TEST_F(JournalTest, FlippedBitFailsAtMostTheWeightOnItsLine) {
  WriteHistory();
  for (size_t at = history_; at < journal_.size(); ++at) {
    if (at % 23 != 0 && journal_[at] != '\n') continue;
    std::string damaged = journal_;
    damaged[at] = static_cast<char>(damaged[at] ^ 1 << at % 8);
    StartWith(damaged);
    const std::string served = Served();
    ASSERT_THAT(served, ::testing::Not(::testing::HasSubstr("old"))) << at;
    // A newline is part of two lines.
    ASSERT_LE(std::ranges::count(served, '-'), journal_[at] == '\n' ? 3 : 2) << at;
    ASSERT_TRUE(Holds("bystander", "old")) << at;
  }
}

TEST_F(JournalTest, OverwrittenOrMissingLinesBringNothingOldBack) {
  WriteHistory();
  std::vector<std::string> journals;
  std::mt19937 random(1);
  for (size_t at = history_; at < journal_.size(); at = journal_.find('\n', at) + 1) {
    const size_t length = journal_.find('\n', at) + 1 - at;
    const size_t within = at + 1 + random() % (length - 2);
    journals.push_back(std::string(journal_).replace(at, length - 1, length - 1, 'x'));
    journals.push_back(journal_.substr(0, within) + std::string(journal_.size() - within, '\0'));
    journals.push_back(journal_.substr(0, at) + std::string(journal_.size() - at, '\0'));
    journals.push_back(std::string(journal_).erase(at, length));
  }
  for (const std::string& journal : journals) {
    StartWith(journal);
    ASSERT_THAT(Served(), ::testing::Not(::testing::HasSubstr("old"))) << Quote(journal);
  }
}

TEST_F(JournalTest, LostEndFailsOnlyWhatItReplacedOrDeleted) {
  WriteHistory();
  for (size_t size = history_; size + 1 < journal_.size(); ++size) {
    if (size % 97 != 0 && journal_[size - 1] != '\n') continue;
    StartWith(journal_.substr(0, size));
    ASSERT_OK(Upload("later", "later"));
    ASSERT_THAT(Served(), ::testing::EndsWith(" - - - ")) << size;
    RestartLogging();
    ASSERT_THAT(Served(), ::testing::AnyOf("- - - - ", "new - - - ")) << size;
    ASSERT_TRUE(Holds("bystander", "old")) << size;
    ASSERT_TRUE(Holds("later", "later")) << size;
  }
}

TEST_F(JournalTest, DoubtOutlastsRestartsAndPreloadsUntilTheWeightIsPutAgain) {
  WriteHistory();
  StartWith(std::string(journal_).replace(journal_.find("delete\""), 6, "??????"));
  for (int start = 0; start < 2; ++start) {
    EXPECT_EQ(Served(), "- - new new ");
    EXPECT_TRUE(FailsWith(Lease({"deleted"}), StatusCode::kDataLoss, "upload it again"));
    EXPECT_EQ(Listing(), "a b");
    ASSERT_OK(Load({.path = WriteModel("m", {"replaced"}), .preload = true}));
    EXPECT_THAT(RestartLogging(), ::testing::HasSubstr("'bystander' on cpu:0 is not served"));
  }
  ASSERT_OK(Upload("replaced", "new"));
  ASSERT_OK(weights_->Delete({{"deleted", "bystander"}}));
  EXPECT_THAT(RestartLogging(), ::testing::Not(::testing::HasSubstr("journal")));
  EXPECT_EQ(Served(), "new - new new ");
}

TEST_F(JournalTest, LoadingAgainMendsADoubtedModel) {
  WriteHistory();
  StartWith(std::string(journal_).replace(journal_.size() - 10, 4, "????"));
  ASSERT_OK(Load({.path = "base", .preload = true}));
  EXPECT_EQ(Served(), "- - - - ");
  ASSERT_OK(Load({"tuned"}));
  EXPECT_EQ(Served(), "- - new new ");
}

TEST_F(JournalTest, FilesThatALostLineOrJournalNamedAreKept) {
  ASSERT_OK(Upload("a", "a"));
  const size_t start = folder_.Read(kJournal).size();
  ASSERT_OK(Upload("b", "b"));
  folder_.Write(kJournal, folder_.Read(kJournal).replace(start, 4, "????"));
  RestartLogging();
  EXPECT_EQ(Files("weights"), 1);
  EXPECT_EQ(Files("damaged"), 2);  // The journal, and b's file.
  fs::remove(folder_ / kJournal);
  RestartLogging();
  EXPECT_EQ(Files("damaged"), 3);
}

TEST_F(JournalTest, FullDiskStopsNoStartAfterACrashOrDamage) {
  WriteHistory();
  const std::string unfinished = journal_.substr(history_, 100);
  std::string flipped = journal_;
  flipped[journal_.rfind("\"b\"")] ^= 1;
  for (const auto& [journal, served] : std::vector<std::pair<std::string, std::string>>{
           {journal_ + unfinished, "new - new new "},
           {journal_ + std::string(500, '\0'), "new - new new "},
           {journal_.substr(0, journal_.size() - 1), "new - new new "},
           {flipped + unfinished, "new - new - "}}) {
    StartWith(journal_);
    Stop();
    folder_.Write(kJournal, journal);
    absl::Status started;
    {
      const FileSizeLimit limit(0);
      started = Restart();
    }
    ASSERT_OK(started);
    EXPECT_EQ(Served(), served);
    ASSERT_OK(Upload("later", "later"));
    RestartLogging();
    EXPECT_EQ(Served(), served);
    EXPECT_TRUE(Holds("later", "later"));
  }
}

}  // namespace
}  // namespace ballast::weights_test
