// Selects a precision, opens its backend and verifies it against the bundle's reference scores.
#include <future>

#include "lcsdk/cpu.h"
#include "runtime/backend.h"

namespace lcsdk::runtime {
namespace {

constexpr int max_default_thread_count = 8, max_thread_count = 1024, max_batch_size = 1024;
constexpr int64_t max_input_bytes = 64 << 20;
// The RMS error allowed, as a fraction of the standard deviation of the known images' scores.
constexpr double reference_score_tolerance = 0.1;

void check_range(const char* name, int value, int min_value, int max_value) {
  if (value >= min_value && value <= max_value) return;
  throw std::invalid_argument("`" + std::string(name) + "` must be from " +
                              std::to_string(min_value) + " to " + std::to_string(max_value) +
                              "; got " + std::to_string(value));
}

void check_options(const RecognizerOptions& options, bool has_engine) {
  check_range("threads", options.threads, 0, max_thread_count);
  check_range("max_batch_size", options.max_batch_size, 1, max_batch_size);
  if (options.threshold && !(options.score && std::isfinite(*options.threshold))) {
    throw std::invalid_argument("`threshold` must be finite, and requires its `score`");
  }
  if (options.precision == (has_engine ? Precision::int8 : Precision::fp16)) {
    throw std::invalid_argument(has_engine ? "with an Engine, `precision` must be fp32 or fp16"
                                           : "on the CPU, `precision` must be fp32 or int8");
  }
}

// Returns the result of `read`, and reports its errors as those of the bundle at `path`.
template <class Read>
auto translate_errors(const std::string& path, Read read) try {
  return read();
} catch (const OptionError&) {
  throw;
} catch (const std::invalid_argument& error) {
  throw ModelError(path + " is truncated or corrupt: " + error.what());
}

// Throws ModelError unless `backend` reproduces the reference scores.
void verify_backend(Backend& backend, const Model& model, const Calibration& calibration) {
  const ReferenceScores& reference = calibration.reference;
  const size_t count = reference.expected.size();
  if (count == 0) return;
  std::vector<InputFrame> frames;
  for (size_t n = 0; n < count; ++n) {
    const Frame frame = Frame::packed(&reference.images[reference.images.size() / count * n],
                                      Pixels::rgb, reference.image_size, reference.image_size);
    frames.push_back({frame, Box::around(frame)});
  }
  std::vector<float> logits(count * size_t(model.class_count)),
      features(count * size_t(model.feature_count));
  std::vector<int64_t> indices(count);
  std::vector<double> scores(count);
  const auto known = std::make_unique<bool[]>(count);
  const Decisions decisions{indices.data(), scores.data(), known.get()};
  backend.classify_frames(frames.data(), count, {decisions, logits.data(), features.data()});
  // The reference score may differ from the rule's.
  cpu::decide(Matrix::dense(logits.data(), DType::float32, int64_t(count), model.class_count),
              {reference.score, 0, false, calibration.rule.statistics}, decisions,
              Matrix::dense(features.data(), DType::float32, int64_t(count), model.feature_count));

  double squared_error = 0, tolerance = reference_score_tolerance * reference.standard_deviation;
  for (size_t n = 0; n < count; ++n) {
    squared_error += std::pow(scores[n] - reference.expected[n], 2);
    // A model whose scores hardly vary still rounds differently on each processor.
    tolerance = std::max(tolerance, 1e-5 * std::abs(reference.expected[n]));
  }
  if (const double rms_error = std::sqrt(squared_error / double(count));
      !(rms_error <= tolerance)) {
    throw ModelError("the reference scores have an RMS error of " + std::to_string(rms_error) +
                     " and the tolerance is " + std::to_string(tolerance) +
                     ", so the bundle's threshold does not hold for this engine");
  }
}

class Loader {
 public:
  Loader(const std::string& path, const RecognizerOptions& options, const OpenBackend& open_engine)
      : path_(path),
        options_(options),
        open_engine_(open_engine),
        archive_(translate_errors(path, [&] { return Archive(path); })),
        model_(translate_errors(path, [&] { return read_model(archive_, path); })) {
    const int64_t max_rows = std::max<int64_t>(1, max_input_bytes / model_.recipe.get_byte_count());
    options_.max_batch_size = model_.fixed_batch_size
                                  ? model_.fixed_batch_size
                                  : int(std::min<int64_t>(options.max_batch_size, max_rows));
  }

  LoadedModel load_best_precision() {
    const Precision requested = options_.precision;
    if (requested == Precision::fp32 || requested == Precision::fp16)
      return load_precision(requested);
    if (open_engine_ || (requested == Precision::automatic && !has_calibration("int8"))) {
      return load_precision(Precision::fp32);
    }
    std::string reason =
        "the bundle has no int8 program for this lcsdk: calibrate it in int8, or open and save it "
        "again in Python";
    const auto has_program = [&] { return has_int8_program(archive_); };
    if (has_calibration("int8") && translate_errors(path_, has_program)) {
      // Only the engine's errors lead to fp32. A corrupt bundle is always an error.
      auto [calibration, program] = read_precision(Precision::int8);
      try {
        return open_backend(Precision::int8, std::move(calibration), std::move(program));
      } catch (const ModelError& error) {
        reason = error.what();
      }
    }
    if (requested == Precision::int8) throw ModelError(reason);
    LoadedModel loaded = load_precision(Precision::fp32);
    loaded.fallback_reason = reason;
    return loaded;
  }

  // Throws ModelError if a member that the backend does not use is corrupt.
  void finish_verification() {
    if (verification_.valid()) translate_errors(path_, [&] { verification_.get(); });
  }

 private:
  bool has_calibration(const char* key) const {
    return translate_errors(path_,
                            [&] { return archive_.get_manifest()["calibrations"].has_key(key); });
  }

  std::pair<Calibration, Program> read_precision(Precision precision) {
    finish_verification();  // the archive allows one reader at a time
    const bool is_int8 = precision == Precision::int8;
    // fp16 shares fp32's calibration unless it has its own.
    const bool is_fp16 = precision == Precision::fp16 && has_calibration("fp16");
    return translate_errors(path_, [&] {
      const char* key = is_int8 ? "int8" : is_fp16 ? "fp16" : "fp32";
      std::pair parts{read_calibration(archive_, model_, key, options_),
                      (is_int8 ? read_int8_program : read_float_program)(archive_, model_)};
      // The unused members, such as the float graph, are hashed while the backend opens.
      verification_ = std::async([this] { archive_.verify_unread_members(); });
      return parts;
    });
  }

  LoadedModel open_backend(Precision precision, Calibration calibration, Program program) try {
    std::unique_ptr<Backend> backend =
        open_engine_ ? open_engine_(std::move(program), model_, calibration, options_)
                     : open_cpu_backend(std::move(program), model_, calibration.rule, options_);
    verify_backend(*backend, model_, calibration);
    return {model_, precision, std::move(calibration), std::move(backend), ""};
  } catch (const ModelError& error) {
    throw ModelError(path_ + ": " + error.what());
  }

  LoadedModel load_precision(Precision precision) {
    auto [calibration, program] = read_precision(precision);
    return open_backend(precision, std::move(calibration), std::move(program));
  }

  const std::string& path_;
  RecognizerOptions options_;
  const OpenBackend& open_engine_;
  Archive archive_;
  const Model model_;
  std::future<void> verification_;
};

}  // namespace

LoadedModel load_model(const std::string& path, RecognizerOptions options,
                       const OpenBackend& open_engine) {
  check_options(options, bool(open_engine));
  if (options.threads == 0) {
    options.threads = std::min(cpu::count_available_cores(), max_default_thread_count);
  }
  Loader loader(path, options, open_engine);
  LoadedModel loaded = loader.load_best_precision();
  loader.finish_verification();
  return loaded;
}

}  // namespace lcsdk::runtime
