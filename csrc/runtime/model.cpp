// Reads the keys and members that docs/bundle.md specifies.
#include "runtime/model.h"

#include <climits>
#include <cstring>

#include "common/parallel.h"
#include "common/scores.h"

namespace lcsdk::runtime {
namespace {

constexpr int format_version = 3;
constexpr int max_batch_pixels = 1 << 26, max_output_count = 1 << 22;
constexpr int max_fdbd_class_count = 4096, max_reference_image_count = 64;

double read_positive_number(const ManifestValue& value) {
  if (!(value.get_number() > 0)) value.throw_mismatch("a number above 0");
  return value.get_number();
}

Recipe read_recipe(const ManifestValue& entry, const ManifestValue& graph) {
  Recipe recipe;
  recipe.height = graph["height"].get_integer(1, max_input_dimension);
  recipe.width = graph["width"].get_integer(1, max_input_dimension);
  recipe.layout = graph["layout"].get_choice<Layout>({"nchw", "nhwc"});
  recipe.dtype = graph["dtype"].get_choice<DType>({"uint8", "float16", "float32"});
  const auto size = entry["size"].get_elements(2, 2);
  size[0].get_integer(recipe.height, recipe.height);
  size[1].get_integer(recipe.width, recipe.width);
  recipe.fit = entry["fit"].get_choice<Fit>({"crop", "stretch", "pad"});
  recipe.filter = entry["filter"].get_choice<Filter>({"antialias", "linear", "nearest", "bicubic"});
  recipe.order = entry["order"].get_choice<Order>({"rgb", "bgr", "gray"});
  graph["channels"].get_integer(recipe.get_channel_count(), recipe.get_channel_count());
  recipe.crop_fraction = entry["crop_fraction"].get_number();
  if (recipe.crop_fraction < (recipe.fit == Fit::crop ? 0.01 : 1) || recipe.crop_fraction > 1) {
    entry["crop_fraction"].throw_mismatch("1, or from 0.01 to 1 if `fit` is crop");
  }
  recipe.scale = float(read_positive_number(entry["scale"]));
  const auto mean = entry["mean"].get_elements(3, 3), deviation = entry["std"].get_elements(3, 3);
  for (size_t channel = 0; channel < 3; ++channel) {
    recipe.mean[channel] = float(mean[channel].get_number());
    recipe.deviation[channel] = float(read_positive_number(deviation[channel]));
  }
  return recipe;
}

Roi read_roi(const ManifestValue& entry) {
  const auto box = entry["box"].get_elements(4, 4), size = entry["frame_size"].get_elements(2, 2);
  const int width = size[0].get_integer(1, max_frame_dimension),
            height = size[1].get_integer(1, max_frame_dimension);
  const int left = box[0].get_integer(0, width - 1), top = box[1].get_integer(0, height - 1);
  const int right = box[2].get_integer(left + 1, width),
            bottom = box[3].get_integer(top + 1, height);
  return {{left, top, right - left, bottom - top}, width, height};
}

// Sums differences, not dot products, so that float32 is accurate for similar rows too.
float compute_squared_distance(const float* first, const float* second, int count) {
  using Vector = float __attribute__((vector_size(16)));
  constexpr int vector_count = 4, step = 4 * vector_count;
  Vector sums[vector_count] = {};
  int index = 0;
  for (; index + step <= count; index += step) {
    for (int n = 0; n < vector_count; ++n) {
      Vector a, b;
      std::memcpy(&a, first + index + 4 * n, sizeof(a));
      std::memcpy(&b, second + index + 4 * n, sizeof(b));
      sums[n] += (a - b) * (a - b);
    }
  }
  const Vector lanes = sums[0] + sums[1] + sums[2] + sums[3];
  float sum = lanes[0] + lanes[1] + lanes[2] + lanes[3];
  for (; index < count; ++index) {
    sum += (first[index] - second[index]) * (first[index] - second[index]);
  }
  return sum;
}

// As `Statistics.inverse_distances` in Python.
std::vector<float> compute_inverse_distances(const std::vector<float>& weight, size_t class_count,
                                             int feature_count, int threads) {
  constexpr int64_t min_work_per_thread = 1 << 24;
  const auto get_row = [&](size_t row) { return &weight[row * size_t(feature_count)]; };
  const std::vector<float> origin(static_cast<size_t>(feature_count));
  std::vector<float> squared_norms(class_count), table(class_count * class_count);
  for (size_t row = 0; row < class_count; ++row) {
    squared_norms[row] = compute_squared_distance(get_row(row), origin.data(), feature_count);
  }
  const int worker_count =
      cpu::choose_worker_count(int64_t(class_count * weight.size()) / min_work_per_thread, threads);
  cpu::parallel_for(int64_t(class_count), worker_count, [&](size_t row, int) {
    for (size_t other = 0; other < row; ++other) {
      const float squared = compute_squared_distance(get_row(row), get_row(other), feature_count);
      if (!(squared > 1e-12f * (squared_norms[row] + squared_norms[other]))) continue;
      table[row * class_count + other] = table[other * class_count + row] = 1 / std::sqrt(squared);
    }
  });
  return table;
}

Score read_score(const ManifestValue& value) {
  try {
    return parse_score(value.get_string());
  } catch (const std::invalid_argument&) {
    value.throw_mismatch("the name of a score");
  }
}

ReferenceScores read_reference_scores(Archive& archive, const ManifestValue& entry,
                                      const std::string& key) {
  ReferenceScores reference;
  reference.image_size = entry["side"].get_integer(1, max_frame_dimension);
  reference.score = read_score(entry["score"]);
  reference.standard_deviation = entry["spread"].get_number();
  for (const ManifestValue& score : entry["expected"].get_elements(1, max_reference_image_count)) {
    reference.expected.push_back(score.get_number());
  }
  const int64_t image_bytes = int64_t(3) * reference.image_size * reference.image_size;
  reference.images = archive.read_array<uint8_t>(key + "/check_pictures",
                                                 image_bytes * int64_t(reference.expected.size()));
  return reference;
}

// Reads the statistics that the rule's score and the reference score need.
void read_statistics(Archive& archive, const Model& model, const std::string& key, int threads,
                     Calibration& calibration) {
  const auto uses_score = [&](Score score) {
    return calibration.rule.score == score || calibration.reference.score == score;
  };
  const int64_t class_count = model.class_count, feature_count = model.feature_count;
  StatisticsTables& tables = *calibration.tables;
  Statistics& statistics = calibration.rule.statistics;
  statistics.class_count = class_count;
  statistics.feature_count = feature_count;
  tables.bias = archive.read_array<float>("head/bias", class_count);
  statistics.bias = tables.bias.data();
  tables.feature_mean = archive.read_array<float>(key + "/feature_mean", feature_count);
  statistics.feature_mean = tables.feature_mean.data();
  if ((uses_score(Score::fdbd) || uses_score(Score::blend)) &&
      class_count <= max_fdbd_class_count) {
    tables.inverse_distances = compute_inverse_distances(
        archive.read_array<float>("head/weight", class_count * feature_count), size_t(class_count),
        model.feature_count, threads);
    statistics.inverse_distances = tables.inverse_distances.data();
  }
  if (const std::string name = key + "/neighbours"; archive.has_member(name)) {
    statistics.neighbour_count = archive.get_member_size(name) / 4 / feature_count;
    tables.neighbours = archive.read_array<float>(name, statistics.neighbour_count * feature_count);
    statistics.neighbours = tables.neighbours.data();
  }
  const ManifestValue parts = archive.get_manifest()["calibrations"][key]["parts"];
  const auto read_standardizer = [&](const char* name) {
    const auto moments = parts[name].get_elements(2, 2);
    return Standardizer{moments[0].get_number(), read_positive_number(moments[1])};
  };
  statistics.scale = read_standardizer("scale");
  statistics.fdbd = read_standardizer("fdbd");
  statistics.exp = read_standardizer("exp");
  statistics.cosine = read_standardizer("cosine");
}

double read_threshold(const ManifestValue& entry, const RecognizerOptions& options) {
  if (options.threshold) return *options.threshold;
  const ManifestValue thresholds = entry["thresholds"];
  if (!options.score) return thresholds[entry["score"].get_string()].get_number();
  std::string choices;
  for (const std::string& name : thresholds.list_keys()) {
    if (parse_score(name) == options.score) return thresholds[name].get_number();
    choices += ", " + name;
  }
  throw OptionError("the bundle has no threshold for `score`: set `threshold`, or choose from" +
                    choices.erase(0, 1));
}

}  // namespace

Model read_model(Archive& archive, const std::string& path) {
  const ManifestValue& manifest = archive.get_manifest();
  manifest["format"].get_choice<int>({"lcsdk"});
  if (const int version = manifest["version"].get_integer(1, INT_MAX); version > format_version) {
    throw ModelError(path + " is a newer bundle, of format " + std::to_string(version) +
                     ", and this lcsdk reads up to format " + std::to_string(format_version) +
                     ": upgrade lcsdk");
  }
  const ManifestValue graph = manifest["graph"];
  Model model{};
  model.recipe = read_recipe(manifest["preprocess"], graph);
  if (graph.has_key("batch")) {
    const int max_batch_size = max_batch_pixels / (model.recipe.width * model.recipe.height);
    model.fixed_batch_size = graph["batch"].get_integer(1, max_batch_size);
  }
  const int max_column_count = max_output_count / std::max(1, model.fixed_batch_size);
  model.class_count = graph["classes"].get_integer(1, max_column_count);
  model.feature_count = graph["features"].get_integer(0, max_column_count);
  const size_t label_count = size_t(model.class_count);
  for (const ManifestValue& label : manifest["labels"].get_elements(label_count, label_count)) {
    model.labels.push_back(label.get_string());
  }
  if (manifest.has_key("background") && manifest["background"].get_bool()) {
    model.background_label = std::move(model.labels.back());
    model.labels.pop_back();
  }
  if (manifest.has_key("roi")) model.roi = read_roi(manifest["roi"]);
  return model;
}

Calibration read_calibration(Archive& archive, const Model& model, const std::string& key,
                             const RecognizerOptions& options) {
  const ManifestValue& manifest = archive.get_manifest();
  const ManifestValue entry = manifest["calibrations"][key];
  Calibration calibration{{}, std::make_unique<StatisticsTables>(), {}, {}};
  Rule& rule = calibration.rule;
  rule.score = options.score ? *options.score : read_score(entry["score"]);
  rule.threshold = read_threshold(entry, options);
  rule.masking = false;  // -inf from an engine is an overflow
  rule.min_contrast = std::max(float(manifest["min_contrast"].get_number()), default_min_contrast);
  if (model.background_label) rule.background_index = model.class_count - 1;
  if (const std::string name = key + "/known_scores";
      archive.has_member(name) && rule.score == read_score(entry["score"])) {
    calibration.known_scores = archive.read_array<double>(name, archive.get_member_size(name) / 8);
    std::sort(calibration.known_scores.begin(), calibration.known_scores.end());
  }
  if (entry.has_key("checks")) {
    calibration.reference = read_reference_scores(archive, entry["checks"], key);
  }
  if (model.feature_count && entry.has_key("parts") &&
      (needs_features(rule.score) || needs_features(calibration.reference.score))) {
    read_statistics(archive, model, key, options.threads, calibration);
  }

  const Matrix logits = Matrix::dense(nullptr, DType::float32, 0, model.class_count),
               features = Matrix::dense(nullptr, DType::float32, 0, model.feature_count);
  check(logits, features, {calibration.reference.score, 0, false, rule.statistics});
  try {
    check(logits, features, rule);
  } catch (const std::invalid_argument& error) {
    if (options.score) throw OptionError(error.what());
    throw;
  }
  return calibration;
}

}  // namespace lcsdk::runtime
