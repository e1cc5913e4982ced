// What a bundle says about its model, and the calibration of one precision.
#pragma once

#include <optional>

#include "lcsdk/recognizer.h"
#include "runtime/archive.h"

namespace lcsdk::runtime {

// `box`, in pixels of a frame of `frame_width` x `frame_height`.
struct Roi {
  Box box;
  int frame_width, frame_height;
};

struct Model {
  std::vector<std::string> labels;  // one per logit, except for the background's
  std::optional<std::string> background_label;
  Recipe recipe;  // with the layout and dtype of the float graph's input
  int class_count, feature_count;
  int fixed_batch_size;  // 0 if the graph accepts any
  std::optional<Roi> roi;
};

// Synthetic images and their scores at calibration, which another engine must reproduce.
struct ReferenceScores {
  int image_size = 0;
  std::vector<uint8_t> images;  // square, RGB
  Score score = Score::exp;
  std::vector<double> expected;   // empty if the bundle has none
  double standard_deviation = 0;  // of the known images' scores
};

// The arrays of `Statistics`. Each is empty if the scores in use do not need it.
struct StatisticsTables {
  std::vector<float> bias, inverse_distances, feature_mean, neighbours;
};

struct Calibration {
  Rule rule;  // its statistics point into `tables`
  std::unique_ptr<StatisticsTables> tables;
  ReferenceScores reference;
  std::vector<double> known_scores;  // ascending; empty unless the bundle has them for this score
};

// The options select a score that the bundle has no threshold or statistics for.
struct OptionError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Both throw std::invalid_argument if the bundle is invalid. The first throws ModelError if it is
// newer, and the second OptionError. `key` is a key of the manifest's `calibrations`.
Model read_model(Archive& archive, const std::string& path);
Calibration read_calibration(Archive& archive, const Model& model, const std::string& key,
                             const RecognizerOptions& options);

}  // namespace lcsdk::runtime
