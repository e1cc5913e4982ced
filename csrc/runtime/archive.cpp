#include "runtime/archive.h"

#include <openssl/evp.h>
#include <zip.h>

#include <filesystem>

#include "lcsdk/recognizer.h"

namespace lcsdk::runtime {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a bundle's arrays are little-endian");

constexpr int64_t max_manifest_bytes = 64 << 20;
constexpr uint64_t max_member_bytes = (1u << 31) - 1;  // the largest graph that protobuf parses
constexpr uint64_t max_total_bytes = 2 * max_member_bytes;
constexpr uint64_t max_deflate_ratio = 1032;
constexpr int64_t chunk_bytes = 1 << 18;  // is hashed while it is still in the cache
constexpr int64_t checksum_length = 64;

int64_t get_file_size(const std::string& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  if (error) throw ModelError("cannot read " + path + ": " + error.message());
  return int64_t(size);
}

zip_t* open_zip(const std::string& path) {
  int code = 0;
  if (zip_t* archive = zip_open(path.c_str(), ZIP_RDONLY, &code)) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const std::string reason = zip_error_strerror(&error);
  zip_error_fini(&error);
  if (code == ZIP_ER_OPEN) throw ModelError("cannot read " + path + ": " + reason);
  throw std::invalid_argument(reason);
}

void compare_checksums(const std::string& name, const std::string& actual,
                       const std::string& expected) {
  if (actual == expected) return;
  const bool is_hexadecimal = expected.size() == checksum_length &&
                              expected.find_first_not_of("0123456789abcdef") == std::string::npos;
  throw std::invalid_argument("the SHA-256 of " + name + " is " + actual + ", expected " +
                              (is_hexadecimal ? expected : "a malformed checksum"));
}

}  // namespace

Archive::Archive(const std::string& path)
    : file_size_(get_file_size(path)),
      zip_(open_zip(path), zip_discard),
      manifest_(read_manifest()) {}

ManifestValue Archive::read_manifest() const {
  uint64_t total_bytes = 0;
  for (zip_int64_t index = 0; index < zip_get_num_entries(zip_.get(), 0); ++index) {
    zip_stat_t entry;
    if (zip_stat_index(zip_.get(), zip_uint64_t(index), 0, &entry) != 0) continue;
    if (entry.size > max_total_bytes - total_bytes) {
      throw std::invalid_argument("its uncompressed size exceeds the limit of 4 GB");
    }
    total_bytes += entry.size;
  }
  const int64_t size = get_member_size("manifest.json");
  if (size > max_manifest_bytes) {
    throw std::invalid_argument("manifest.json has " + std::to_string(size) +
                                " bytes; the limit is " + std::to_string(max_manifest_bytes));
  }
  require_member_size("manifest.sha256", checksum_length);
  std::string text(size_t(size), '\0'), expected(checksum_length, '\0');
  read_and_hash("manifest.sha256", expected.data());
  compare_checksums("manifest.json", read_and_hash("manifest.json", text.data()), expected);
  return ManifestValue::parse_text(text);
}

int64_t Archive::get_member_size(const std::string& name) const {
  zip_stat_t entry;
  if (zip_stat(zip_.get(), name.c_str(), 0, &entry) != 0) {
    throw std::invalid_argument(name + " is missing");
  }
  const std::string size = name + " has " + std::to_string(entry.size) + " bytes";
  if (entry.size > max_member_bytes) {
    throw std::invalid_argument(size + "; the limit is " + std::to_string(max_member_bytes));
  }
  if (entry.comp_method != ZIP_CM_STORE && entry.comp_method != ZIP_CM_DEFLATE) {
    throw std::invalid_argument(name + " has ZIP method " + std::to_string(entry.comp_method) +
                                "; expected stored or deflated");
  }
  // Callers allocate the declared size, so it must be one that the file can hold.
  const uint64_t max_ratio = entry.comp_method == ZIP_CM_STORE ? 1 : max_deflate_ratio;
  if (entry.size / max_ratio > std::min<uint64_t>(entry.comp_size, uint64_t(file_size_))) {
    throw std::invalid_argument(size + ", more than the file holds");
  }
  return int64_t(entry.size);
}

void Archive::require_member_size(const std::string& name, int64_t expected) const {
  if (const int64_t actual = get_member_size(name); actual != expected) {
    throw std::invalid_argument(name + " has " + std::to_string(actual) + " bytes, expected " +
                                std::to_string(expected));
  }
}

std::string Archive::read_member(const std::string& name) {
  std::string data(size_t(get_member_size(name)), '\0');
  read_verified(name, data.data());
  return data;
}

void Archive::verify_unread_members() {
  for (const std::string& name : manifest_["sha256"].list_keys()) {
    if (!verified_names_.count(name)) read_verified(name, nullptr);
  }
}

void Archive::read_verified(const std::string& name, void* destination) {
  compare_checksums(name, read_and_hash(name, destination), manifest_["sha256"][name].get_string());
  verified_names_.insert(name);
}

// Returns the member's SHA-256 in hexadecimal. A null `destination` discards its content.
std::string Archive::read_and_hash(const std::string& name, void* destination) const {
  const int64_t size = get_member_size(name);
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(
      zip_fopen(zip_.get(), name.c_str(), 0), zip_fclose);
  if (!file) throw std::invalid_argument(name + ": " + zip_strerror(zip_.get()));
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!hash || !EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr)) {
    throw ModelError("OpenSSL does not provide SHA-256");
  }
  std::vector<char> scratch(size_t(destination ? 0 : std::min(size, chunk_bytes)));
  for (int64_t offset = 0; offset < size; offset += chunk_bytes) {
    char* chunk = destination ? static_cast<char*>(destination) + offset : scratch.data();
    const int64_t count = std::min(chunk_bytes, size - offset);
    if (zip_fread(file.get(), chunk, zip_uint64_t(count)) != count) {
      throw std::invalid_argument(name + " ends before its " + std::to_string(size) + " bytes");
    }
    EVP_DigestUpdate(hash.get(), chunk, size_t(count));
  }
  unsigned char digest[checksum_length / 2];
  EVP_DigestFinal_ex(hash.get(), digest, nullptr);
  std::string text;
  for (const unsigned char byte : digest) {
    for (const int nibble : {byte >> 4, byte & 15}) text += "0123456789abcdef"[nibble];
  }
  return text;
}

}  // namespace lcsdk::runtime
