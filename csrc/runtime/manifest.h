// Typed access to manifest.json.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace lcsdk::runtime {

// A value and its key path. Each accessor throws std::invalid_argument, naming the key, if the
// value is missing or has another type or range.
class ManifestValue {
 public:
  static ManifestValue parse_text(std::string_view text);

  // Whether this object has `key`, with a value other than null.
  bool has_key(const std::string& key) const;
  ManifestValue operator[](const std::string& key) const;
  std::vector<std::string> list_keys() const;
  std::vector<ManifestValue> get_elements(size_t min_count, size_t max_count) const;

  bool get_bool() const;
  double get_number() const;
  int get_integer(int min_value, int max_value) const;
  const std::string& get_string() const;

  // Returns the enumerator whose index is that of this string in `names`.
  template <class Enum>
  Enum get_choice(std::initializer_list<std::string_view> names) const {
    return Enum(find_choice(names));
  }

  [[noreturn]] void throw_mismatch(const std::string& expected) const;

 private:
  ManifestValue(std::shared_ptr<const nlohmann::json> value, std::string path)
      : value_(std::move(value)), path_(std::move(path)) {}
  int find_choice(std::initializer_list<std::string_view> names) const;

  std::shared_ptr<const nlohmann::json> value_;  // shares ownership of the entire document
  std::string path_;
};

}  // namespace lcsdk::runtime
