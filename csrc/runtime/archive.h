// The bundle's container: a ZIP file with a manifest that holds each member's SHA-256.
#pragma once

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>

#include "runtime/manifest.h"

struct zip;

namespace lcsdk::runtime {

// Reads members into memory only, so member names are never used as file system paths. Every
// function throws std::invalid_argument if the file is corrupt or exceeds a size limit.
class Archive {
 public:
  // Throws ModelError if `path` cannot be read.
  explicit Archive(const std::string& path);

  const ManifestValue& get_manifest() const { return manifest_; }
  bool has_member(const std::string& name) const { return manifest_["sha256"].has_key(name); }
  int64_t get_member_size(const std::string& name) const;
  std::string read_member(const std::string& name);

  // Returns the member `name`, which must hold exactly `count` finite elements.
  template <class T>
  std::vector<T> read_array(const std::string& name, int64_t count) {
    require_member_size(name, count * int64_t(sizeof(T)));
    std::vector<T> array(static_cast<size_t>(count));
    read_verified(name, array.data());
    if (!std::all_of(array.begin(), array.end(), [](T value) { return std::isfinite(value); })) {
      throw std::invalid_argument(name + " contains NaN or infinity");
    }
    return array;
  }

  // Verifies the checksum of each member that has not been read.
  void verify_unread_members();

 private:
  void require_member_size(const std::string& name, int64_t expected) const;
  void read_verified(const std::string& name, void* destination);
  std::string read_and_hash(const std::string& name, void* destination) const;
  ManifestValue read_manifest() const;

  int64_t file_size_;
  std::unique_ptr<zip, void (*)(zip*)> zip_;
  ManifestValue manifest_;
  std::set<std::string> verified_names_;
};

}  // namespace lcsdk::runtime
