// Selects each frame's region, and converts the backend's decisions to results.
#include "lcsdk/recognizer.h"

#include <limits>

#include "runtime/implementation.h"

namespace lcsdk {
namespace {

using runtime::InputFrame;
using runtime::LoadedModel;

// Frames per call of the backend. It bounds the arrays on the stack, so that no call allocates.
constexpr size_t chunk_size = 64;
// Covers sizes that were rounded to whole codec blocks, such as 1920 x 1088 for 16:9.
constexpr double aspect_ratio_tolerance = 0.01;

std::string format_size(int width, int height) {
  return std::to_string(width) + " x " + std::to_string(height);
}

Result create_error_result(std::string_view error) {
  Result result;
  result.score = std::numeric_limits<double>::quiet_NaN();
  result.error = error;
  return result;
}

// Returns the region to classify, or nothing if `frame` has another aspect ratio than the ROI's.
std::optional<Box> select_region(const Frame& frame, const runtime::Model& model) {
  check(frame, Box::around(frame), model.recipe);
  if (!model.roi) return Box::around(frame);
  const auto& [box, frame_width, frame_height] = *model.roi;
  const double scale_x = double(frame.width) / frame_width,
               scale_y = double(frame.height) / frame_height;
  if (std::abs(scale_x - scale_y) > aspect_ratio_tolerance * std::max(scale_x, scale_y)) return {};
  // Ties round to even, as in Python. At least one pixel remains at any scale.
  const auto scale = [](int value, double factor) { return int(std::nearbyint(value * factor)); };
  const int left = std::min(scale(box.left, scale_x), frame.width - 1),
            top = std::min(scale(box.top, scale_y), frame.height - 1);
  return Box{left, top, std::max(scale(box.left + box.width, scale_x) - left, 1),
             std::max(scale(box.top + box.height, scale_y) - top, 1)};
}

Box clip_box(const Box& box, size_t index, const Frame& frame) {
  const int left = std::max(box.left, 0), top = std::max(box.top, 0);
  const int64_t right = std::min<int64_t>(int64_t(box.left) + box.width, frame.width),
                bottom = std::min<int64_t>(int64_t(box.top) + box.height, frame.height);
  if (right > left && bottom > top) return {left, top, int(right - left), int(bottom - top)};
  throw std::invalid_argument(
      "box " + std::to_string(index) + " holds no pixel of the " +
      format_size(frame.width, frame.height) + " frame; got left=" + std::to_string(box.left) +
      ", top=" + std::to_string(box.top) + " and a size of " + format_size(box.width, box.height));
}

Result create_result(const LoadedModel& loaded, int64_t index, double score, bool known,
                     bool blank) {
  if (std::isnan(score)) {
    return create_error_result("the model gave non-finite logits (NaN or infinity)");
  }
  Result result;
  const Rule& rule = loaded.calibration.rule;
  const bool is_background_class = index == rule.background_index;
  result.closest =
      is_background_class ? *loaded.model.background_label : loaded.model.labels[size_t(index)];
  result.background = is_background_class && score >= rule.threshold;
  if (const std::vector<double>& scores = loaded.calibration.known_scores; !scores.empty()) {
    const auto rank = std::upper_bound(scores.begin(), scores.end(), score) - scores.begin();
    result.p_value = double(rank) / double(scores.size());
  }
  result.index = int(index);
  result.score = score;
  result.known = known;
  result.blank = blank;
  if (known) result.label = result.closest;
  return result;
}

// `get_input(n)` returns image n, or nothing if the ROI does not fit it.
template <class GetInput>
void classify_inputs(LoadedModel& loaded, std::mutex& mutex, size_t count, Result* results,
                     GetInput get_input) {
  for (size_t next = 0; next < count;) {
    InputFrame inputs[chunk_size];
    Result* destinations[chunk_size];
    size_t input_count = 0;
    for (; next < count && input_count < chunk_size; ++next) {
      if (const std::optional<InputFrame> input = get_input(next)) {
        inputs[input_count] = *input;
        destinations[input_count++] = &results[next];
      } else {
        results[next] = create_error_result("the frame has another aspect ratio than the ROI's");
      }
    }
    int64_t index[chunk_size];
    double score[chunk_size];
    bool known[chunk_size], blank[chunk_size];
    const std::lock_guard lock(mutex);
    loaded.backend->classify_frames(inputs, input_count, {{index, score, known, blank}});
    for (size_t n = 0; n < input_count; ++n) {
      *destinations[n] = create_result(loaded, index[n], score[n], known[n], blank[n]);
    }
  }
}

}  // namespace

Recognizer Recognizer::load(const std::string& path, const RecognizerOptions& options) {
  return Recognizer(std::make_unique<Implementation>(runtime::load_model(path, options)));
}

Recognizer::Recognizer(std::unique_ptr<Implementation> implementation)
    : implementation_(std::move(implementation)) {}
Recognizer::Recognizer(Recognizer&&) noexcept = default;
Recognizer& Recognizer::operator=(Recognizer&&) noexcept = default;
Recognizer::~Recognizer() = default;

Result Recognizer::classify_frame(const Frame& frame, Memory memory) {
  const runtime::Model& model = implementation_->model;
  const std::optional<Box> box = select_region(frame, model);
  if (!box) {
    throw std::invalid_argument(
        "the ROI is of a " + format_size(model.roi->frame_width, model.roi->frame_height) +
        " frame, and cannot be scaled to a " + format_size(frame.width, frame.height) +
        " frame, which has another aspect ratio");
  }
  Result result;
  classify_regions(frame, &*box, 1, &result, memory);
  return result;
}

void Recognizer::classify_frames(const Frame* frames, size_t count, Result* results,
                                 Memory memory) {
  const auto get_input = [&](size_t n) -> std::optional<InputFrame> {
    const std::optional<Box> box = select_region(frames[n], implementation_->model);
    if (!box) return {};
    return InputFrame{frames[n], *box, memory == Memory::device};
  };
  classify_inputs(*implementation_, implementation_->backend_mutex, count, results, get_input);
}

void Recognizer::classify_regions(const Frame& frame, const Box* boxes, size_t count,
                                  Result* results, Memory memory) {
  check(frame, Box::around(frame), implementation_->model.recipe);
  const auto get_input = [&](size_t n) {
    return InputFrame{frame, clip_box(boxes[n], n, frame), memory == Memory::device};
  };
  classify_inputs(*implementation_, implementation_->backend_mutex, count, results, get_input);
}

std::vector<Result> Recognizer::classify_frames(const std::vector<Frame>& frames, Memory memory) {
  std::vector<Result> results(frames.size());
  classify_frames(frames.data(), frames.size(), results.data(), memory);
  return results;
}

std::vector<Result> Recognizer::classify_regions(const Frame& frame, const std::vector<Box>& boxes,
                                                 Memory memory) {
  std::vector<Result> results(boxes.size());
  classify_regions(frame, boxes.data(), boxes.size(), results.data(), memory);
  return results;
}

const std::vector<std::string>& Recognizer::get_labels() const {
  return implementation_->model.labels;
}

double Recognizer::get_threshold() const { return implementation_->calibration.rule.threshold; }
Precision Recognizer::get_precision() const { return implementation_->precision; }

const std::string& Recognizer::get_fallback_reason() const {
  return implementation_->fallback_reason;
}

}  // namespace lcsdk
