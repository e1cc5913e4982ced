#include "runtime/manifest.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace lcsdk::runtime {
namespace {

// Each parsed container takes about 70 bytes, so 64 MB of brackets would take gigabytes.
constexpr int64_t max_container_count = 1 << 22;
constexpr size_t max_quoted_length = 80;

}  // namespace

ManifestValue ManifestValue::parse_text(std::string_view text) {
  const auto opens_container = [](char c) { return c == '[' || c == '{'; };
  if (std::count_if(text.begin(), text.end(), opens_container) > max_container_count) {
    throw std::invalid_argument("manifest.json exceeds the limit of " +
                                std::to_string(max_container_count) + " arrays and objects");
  }
  try {
    return {std::make_shared<nlohmann::json>(nlohmann::json::parse(text.begin(), text.end())), ""};
  } catch (const nlohmann::json::exception& error) {
    throw std::invalid_argument(std::string("manifest.json is not valid JSON: ") + error.what());
  }
}

bool ManifestValue::has_key(const std::string& key) const {
  if (!value_->is_object()) throw_mismatch("an object");
  const auto entry = value_->find(key);
  return entry != value_->end() && !entry->is_null();
}

ManifestValue ManifestValue::operator[](const std::string& key) const {
  std::string path = path_.empty() ? key : path_ + "." + key;
  if (!has_key(key)) throw std::invalid_argument("manifest.json: `" + path + "` is missing");
  return {{value_, &*value_->find(key)}, std::move(path)};
}

std::vector<std::string> ManifestValue::list_keys() const {
  if (!value_->is_object()) throw_mismatch("an object");
  std::vector<std::string> keys;
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) keys.push_back(entry.key());
  return keys;
}

std::vector<ManifestValue> ManifestValue::get_elements(size_t min_count, size_t max_count) const {
  if (!value_->is_array() || value_->size() < min_count || value_->size() > max_count) {
    throw_mismatch("an array of " + std::to_string(min_count) +
                   (min_count == max_count ? "" : " to " + std::to_string(max_count)));
  }
  std::vector<ManifestValue> elements;
  for (const nlohmann::json& element : *value_) {
    elements.push_back({{value_, &element}, path_ + "[" + std::to_string(elements.size()) + "]"});
  }
  return elements;
}

bool ManifestValue::get_bool() const {
  if (!value_->is_boolean()) throw_mismatch("true or false");
  return value_->get<bool>();
}

// The parser rejects NaN and numbers that overflow a double.
double ManifestValue::get_number() const {
  if (!value_->is_number()) throw_mismatch("a number");
  return value_->get<double>();
}

int ManifestValue::get_integer(int min_value, int max_value) const {
  if (!value_->is_number_integer() || get_number() < min_value || get_number() > max_value) {
    throw_mismatch(min_value == max_value ? std::to_string(min_value)
                                          : "an integer from " + std::to_string(min_value) +
                                                " to " + std::to_string(max_value));
  }
  return int(get_number());
}

const std::string& ManifestValue::get_string() const {
  if (!value_->is_string()) throw_mismatch("a string");
  return value_->get_ref<const std::string&>();
}

int ManifestValue::find_choice(std::initializer_list<std::string_view> names) const {
  const auto match = std::find(names.begin(), names.end(), get_string());
  if (match != names.end()) return int(match - names.begin());
  std::string choices;
  for (const std::string_view name : names) choices.append(", ").append(name);
  throw_mismatch("one of" + choices.substr(1));
}

void ManifestValue::throw_mismatch(const std::string& expected) const {
  // Containers are not printed: the serializer recurses, and the nesting depth is unbounded.
  const std::string actual =
      value_->is_structured()
          ? "an " + std::string(value_->type_name()) + " of " + std::to_string(value_->size())
          : value_->dump(-1, ' ', /*ensure_ascii=*/true).substr(0, max_quoted_length);
  throw std::invalid_argument("manifest.json" + (path_.empty() ? "" : ": `" + path_ + "`") +
                              " is " + actual + ", expected " + expected);
}

}  // namespace lcsdk::runtime
