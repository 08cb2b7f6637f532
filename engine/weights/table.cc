#include "engine/weights/table.h"

namespace ballast {

const WeightTable::Entry* WeightTable::FindByChecksum(const std::string& sha256) const {
  for (auto match = by_checksum_.lower_bound({sha256, ""});
       match != by_checksum_.end() && match->first == sha256; ++match) {
    if (const Entry* entry = Find(match->second); entry->loss.ok()) return entry;
  }
  return nullptr;
}

WeightTable::Entry& WeightTable::Insert(WeightSpec spec, uint64_t generation) {
  auto& [name, entry] = *entries_.try_emplace(spec.name).first;
  entry.spec = std::move(spec);
  entry.generation = generation;
  if (entry.spec.doubted) {
    entry.loss = absl::DataLossError(
        Cat("weight ", Quote(name), " may be out of date, since the store was damaged: ",
            entry.spec.is_upload() ? "upload" : "load", " it again, or delete it"));
  }
  by_name_.emplace(name, &entry);
  if (!entry.spec.sha256.empty()) by_checksum_.emplace(entry.spec.sha256, name);
  return entry;
}

void WeightTable::SetPinned(Entry& entry, bool pinned) {
  Uncount(entry);
  entry.spec.pinned = pinned;
  Count(entry);
}

WeightTable::Resident WeightTable::Erase(Entry& entry) {
  Resident resident = SetResident(entry, nullptr);
  by_checksum_.erase({entry.spec.sha256, entry.spec.name});
  by_name_.erase(entry.spec.name);
  entries_.erase(entries_.find(entry.spec.name));
  return resident;
}

WeightTable::Resident WeightTable::SetResident(Entry& entry, Resident resident) {
  Uncount(entry);
  entry.resident.swap(resident);
  Count(entry);
  return resident;
}

void WeightTable::Count(Entry& entry) {
  if (!entry.resident) return;
  if (entry.evictable()) {
    entry.position = by_use_.insert(by_use_.end(), &entry);
  } else {
    fixed_bytes_ += entry.resident->buffer.bytes();
  }
}

void WeightTable::Uncount(Entry& entry) {
  if (!entry.resident) return;
  if (entry.evictable()) {
    by_use_.erase(entry.position);
  } else {
    fixed_bytes_ -= entry.resident->buffer.bytes();
  }
}

}  // namespace ballast
