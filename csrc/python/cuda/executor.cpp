#include "lcsdk/executor.h"

#include "python/cuda/bindings.h"
#include "python/frames.h"

namespace lcsdk::python {
namespace {

// Calls Python from any thread. A DeviceError becomes the executor's own error type, so that a
// failed capture falls back to plain launches.
template <class Result = void, class... Arguments>
Result call_python(py::handle function, Arguments... arguments) {
  const py::gil_scoped_acquire gil_acquire;
  try {
    return function(arguments...).template cast<Result>();
  } catch (const py::error_already_set& error) {
    if (!error.matches(py::module_::import("lcsdk.errors").attr("DeviceError"))) throw;
    throw cuda::Error(py::str(error.value()));
  }
}

py::array create_rows(const Matrix& matrix, size_t row_count) {
  const py::dtype dtype("f" + std::to_string(get_element_size(matrix.dtype)));
  return py::array(dtype, {py::ssize_t(row_count), py::ssize_t(matrix.column_count)});
}

// Python serializes the calls, and closes it before dropping it.
class PythonExecutor {
 public:
  PythonExecutor(const Recipe& recipe, const Rule& rule, const DeviceStatistics* tables,
                 Address input_address, py::handle logits, py::handle features,
                 std::vector<int> batch_sizes, py::object enqueue_engine, Address stream,
                 Address upload_stream, py::object allocate, py::object free, bool use_graphs,
                 int threads)
      : enqueue_engine_(std::move(enqueue_engine)),
        allocate_(std::move(allocate)),
        free_(std::move(free)) {
    config_ = {CudaArrayFields(logits).device,
               recipe,
               rule,
               cast_to_pointer(input_address),
               read_cuda_matrix(logits, "logits"),
               read_cuda_matrix(features, "features"),
               std::move(batch_sizes),
               cast_to_stream(stream),
               cast_to_stream(upload_stream),
               allocate_.is_none() ? nullptr : create_allocator(),
               use_graphs,
               threads};
    config_.rule.statistics = tables ? tables->statistics : Statistics{};
    const py::gil_scoped_release gil_release;
    executor_.emplace(config_,
                      [this](int size, cuda::Stream) { call_python(enqueue_engine_, size); });
  }

  py::list decide(const py::sequence& frames) {
    read_frames(frames);
    classify_inputs({});
    return create_decisions();
  }

  // Takes the user's own arrays. Returns None if one of them needs conversion or is invalid: the
  // caller then creates frames, which also reports the cause.
  py::object decide_arrays(const py::tuple& images, py::handle pixels) {
    try {
      if (!read_arrays(images, pixels.cast<std::optional<std::string>>())) return py::none();
    } catch (const std::exception&) {
      return py::none();
    }
    classify_inputs({});
    return create_decisions();
  }

  py::tuple compute_outputs(const py::sequence& frames) {
    py::array logits = create_rows(config_.logits, frames.size());
    py::array features = create_rows(config_.features, frames.size());
    py::array_t<float> contrast(py::ssize_t(frames.size()));
    read_frames(frames);
    classify_inputs({{}, logits.mutable_data(), features.mutable_data(), contrast.mutable_data()});
    return py::make_tuple(logits, features, contrast);
  }

  std::string get_capture_error() { return get_executor().get_capture_error(); }
  void close() { executor_.reset(); }

 private:
  cuda::Allocator create_allocator() {
    const auto free_memory = [this](void* memory) {
      try {
        call_python(free_, reinterpret_cast<Address>(memory));
      } catch (const std::exception&) {
        // A deleter cannot throw. Python still owns the memory, and frees it when it closes.
      }
    };
    return [this, free_memory](size_t byte_count, cuda::MemoryKind kind) {
      const bool pinned = kind == cuda::MemoryKind::pinned;
      return std::shared_ptr<void>(
          cast_to_pointer(call_python<Address>(allocate_, byte_count, pinned)), free_memory);
    };
  }

  cuda::Executor& get_executor() {
    if (!executor_) throw std::invalid_argument("this recognizer is closed");
    return *executor_;
  }

  void add_input(const FrameView& view, const Corners& corners) {
    if (view.device != host_device && view.device != config_.device) {
      throw std::invalid_argument(py::str("the frame is on cuda:{}, and the recognizer on cuda:{}")
                                      .format(view.device, config_.device));
    }
    inputs_.push_back({view.frame, read_box(corners, view.frame), view.device != host_device});
  }

  bool read_arrays(const py::tuple& images, const std::optional<std::string>& pixels) {
    inputs_.clear();
    producer_streams_.clear();
    for (const py::handle image : images) {
      if (py::isinstance<py::array>(image)) {
        add_input(read_frame(image, pixels.value_or("bgr")), {});
        continue;
      }
      const std::optional<ProducedArray> array = pixels ? read_foreign_frame(image) : std::nullopt;
      if (!array) return false;
      add_input(read_frame(image, &array->view, 1, *pixels), {});
      if (array->stream &&
          (producer_streams_.empty() || producer_streams_.back() != array->stream)) {
        producer_streams_.push_back(*array->stream);
      }
    }
    return true;
  }

  // Each item is an lcsdk.images.frame.Frame.
  void read_frames(const py::sequence& frames) {
    inputs_.clear();
    producer_streams_.clear();
    py::object previous_image, previous_pixels;
    FrameView view{};
    for (const py::tuple item : frames) {
      const py::object image = item[0], pixels = item[1];
      if (!image.is(previous_image) || !pixels.is(previous_pixels)) {
        view = read_frame(image, pixels.cast<std::string_view>());
      }
      previous_image = image, previous_pixels = pixels;
      add_input(view, item[2].cast<Corners>());
    }
  }

  void classify_inputs(cuda::BatchOutputs out) {
    cuda::Executor& executor = get_executor();
    if (indices_.size() < inputs_.size()) {
      known_ = std::make_unique<bool[]>(inputs_.size());
      blank_ = std::make_unique<bool[]>(inputs_.size());
      scores_.resize(inputs_.size());
      indices_.resize(inputs_.size());
    }
    out.decisions = {indices_.data(), scores_.data(), known_.get(), blank_.get()};
    const py::gil_scoped_release gil_release;
    for (const cuda::Stream stream : producer_streams_) {
      const cuda::DeviceScope scope(config_.device);
      cuda::check_status(cudaStreamSynchronize(stream), "synchronize");
    }
    executor.classify_frames(inputs_.data(), inputs_.size(), out);
  }

  py::list create_decisions() const {
    py::list decisions(inputs_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      decisions[i] = py::make_tuple(indices_[i], scores_[i], known_[i], blank_[i]);
    }
    return decisions;
  }

  py::object enqueue_engine_, allocate_, free_;
  cuda::ExecutorConfig config_;
  std::optional<cuda::Executor> executor_;
  std::vector<cuda::InputFrame> inputs_;
  std::vector<cuda::Stream> producer_streams_;  // they may still be writing the inputs
  std::vector<int64_t> indices_;
  std::vector<double> scores_;
  std::unique_ptr<bool[]> known_, blank_;
};

}  // namespace

void export_executor(py::module_& module) {
  py::class_<PythonExecutor>(module, "Executor")
      .def(py::init<const Recipe&, const Rule&, const DeviceStatistics*, Address, py::handle,
                    py::handle, std::vector<int>, py::object, Address, Address, py::object,
                    py::object, bool, int>(),
           py::kw_only(), py::arg("recipe"), py::arg("rule"), py::arg("tables"),
           py::arg("input_address"), py::arg("logits"), py::arg("features"), py::arg("batch_sizes"),
           py::arg("enqueue_engine"), py::arg("stream") = 0, py::arg("upload_stream") = 0,
           py::arg("allocate") = py::none(), py::arg("free") = py::none(),
           py::arg("use_graphs") = true, py::arg("threads") = 0)
      .def_property_readonly("capture_error", &PythonExecutor::get_capture_error)
      .def("decide", &PythonExecutor::decide)
      .def("decide_arrays", &PythonExecutor::decide_arrays)
      .def("compute_outputs", &PythonExecutor::compute_outputs)
      .def("close", &PythonExecutor::close);
}

}  // namespace lcsdk::python
