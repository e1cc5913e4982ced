// Frames to labels from a .lcsdk bundle, with the results of the Python package.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "lcsdk/decide.h"
#include "lcsdk/engine.h"
#include "lcsdk/preprocess.h"

namespace lcsdk {

// A bundle is unreadable, corrupt, too large or too new, its graph cannot run, or the engine does
// not reproduce its reference scores.
struct ModelError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The prediction for one image. Its strings are null-terminated, and live as long as the
// recognizer.
struct Result {
  bool known = false;
  std::string_view label = "";    // the class name; empty unless `known`
  std::string_view closest = "";  // the class with the highest logit, known or not
  int index = -1;                 // of `closest`
  double score = 0;               // higher means more known
  bool blank = false;             // almost uniform, as with a covered lens, and so never known
  bool background = false;        // a trained model's empty scene; then neither known nor blank
  std::optional<double> p_value;  // the fraction of known calibration images that scored no higher
  std::string_view error = "";    // if not empty, there is no prediction and `score` is NaN
};

// `automatic` is int8 on the CPU if the bundle has it, and otherwise fp32. The CPU also runs fp32,
// and an Engine also runs fp16.
enum class Precision { automatic, fp32, fp16, int8 };

// Where the pixels of a frame are. `device` requires an Engine, and completely written frames.
enum class Memory { host, device };

struct RecognizerOptions {
  Precision precision = Precision::automatic;
  std::optional<Score> score;       // by default the bundle's; another brings its own threshold
  std::optional<double> threshold;  // replaces the calibrated one; requires `score`
  int threads = 0;                  // 0 means the available cores, up to 8
  int max_batch_size = 8;           // frames per engine call; a call may pass any number
  int device = 0;                   // the CUDA device of an Engine
};

// Any number of threads may share one recognizer; their calls run one at a time.
class Recognizer {
 public:
  // Loads the bundle at `path` into ONNX Runtime on the CPU, and verifies its checksums and
  // reference scores. Throws ModelError, or std::invalid_argument for invalid `options`.
  static Recognizer load(const std::string& path, const RecognizerOptions& options = {});

  // As above, on the CUDA executor with `engine`, which must outlive the recognizer. Also throws
  // cuda::Error, and whatever `engine` throws. Requires an lcsdk that was built with CUDA.
  static Recognizer load(const std::string& path, Engine& engine,
                         const RecognizerOptions& options = {});

  Recognizer(Recognizer&&) noexcept;
  Recognizer& operator=(Recognizer&&) noexcept;
  ~Recognizer();

  // Classifies the bundle's ROI of `frame`, or all of it if there is none.
  // Throws std::invalid_argument if `frame` is invalid or has another aspect ratio than the ROI's.
  Result classify_frame(const Frame& frame, Memory memory = Memory::host);

  // Writes `count` results. A frame with another aspect ratio than the ROI's gets an `error`.
  // Throws std::invalid_argument if a frame is invalid.
  void classify_frames(const Frame* frames, size_t count, Result* results,
                       Memory memory = Memory::host);

  // Writes the results of `count` boxes, which are clipped to `frame`. The ROI does not apply.
  // Throws std::invalid_argument if `frame` is invalid or a box holds none of its pixels.
  void classify_regions(const Frame& frame, const Box* boxes, size_t count, Result* results,
                        Memory memory = Memory::host);

  // The same two functions for vectors. They allocate the results.
  std::vector<Result> classify_frames(const std::vector<Frame>& frames,
                                      Memory memory = Memory::host);
  std::vector<Result> classify_regions(const Frame& frame, const std::vector<Box>& boxes,
                                       Memory memory = Memory::host);

  const std::vector<std::string>& get_labels() const;  // without the background
  double get_threshold() const;
  Precision get_precision() const;  // never `automatic`

  // Returns why the bundle runs in fp32 although it is calibrated in int8; empty otherwise.
  const std::string& get_fallback_reason() const;

 private:
  class Implementation;
  explicit Recognizer(std::unique_ptr<Implementation> implementation);

  std::unique_ptr<Implementation> implementation_;
};

}  // namespace lcsdk
