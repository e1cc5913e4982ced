// Runs a program on ONNX Runtime, between the CPU kernels and in buffers that are allocated once.
#include <onnxruntime_cxx_api.h>

#include <cstdlib>
#include <numeric>

#include "runtime/backend.h"

namespace lcsdk::runtime {
namespace {

constexpr int64_t max_buffer_bytes = int64_t(1) << 31;  // of all tensors together
constexpr const char* activations_name = "lcsdk_activations";

// Newer releases read this before any API can disable their telemetry. It is set during static
// initialization, because setenv is not safe once the application has threads.
[[maybe_unused]] const int telemetry_status = setenv("ORT_DISABLE_TELEMETRY", "1", 1);

// Rows of one shape, one per frame.
struct Tensor {
  std::vector<int64_t> shape;
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  size_t row_bytes = 0;
  std::shared_ptr<void> memory;

  template <class T = float>
  T* get_row(size_t row) const {
    return reinterpret_cast<T*>(static_cast<char*>(memory.get()) + row * row_bytes);
  }
};

// The inputs or outputs of one session.
struct TensorList {
  std::vector<std::string> names;
  std::vector<const char*> name_pointers;
  std::vector<const Tensor*> tensors;
  std::vector<std::vector<Ort::Value>> values;  // by batch size - 1

  void add_tensor(std::string name, const Tensor& tensor) {
    names.push_back(std::move(name));
    tensors.push_back(&tensor);
  }

  void create_values(int capacity) {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    for (const std::string& name : names) name_pointers.push_back(name.c_str());
    for (int batch_size = 1; batch_size <= capacity; ++batch_size) {
      std::vector<Ort::Value>& batch = values.emplace_back();
      for (const Tensor* tensor : tensors) {
        std::vector<int64_t> shape = tensor->shape;
        shape.insert(shape.begin(), batch_size);
        batch.push_back(Ort::Value::CreateTensor(memory, tensor->memory.get(),
                                                 size_t(batch_size) * tensor->row_bytes,
                                                 shape.data(), shape.size(), tensor->type));
      }
    }
  }
};

struct Segment {
  Ort::Session session;
  TensorList inputs, outputs;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(Program program, const Model& model, const Rule& rule,
             const RecognizerOptions& options)
      : program_(std::move(program)),
        rule_(rule),
        threads_(options.threads),
        capacity_(options.max_batch_size),
        has_fixed_batch_(model.fixed_batch_size > 0),
        contrast_(size_t(capacity_)) {
    environment_.DisableTelemetryEvents();
    allocate_tensors(model);
    for (size_t index = 0; index < program_.segments.size(); ++index) open_segment(index);
    if (!program_.head.empty()) {
      Segment& head = open_session(std::move(program_.head));
      head.inputs.add_tensor(EngineBindings::features_name, get_features());
      head.outputs.add_tensor(EngineBindings::logits_name, get_logits());
    }
    for (Segment& segment : segments_) {
      segment.inputs.create_values(capacity_);
      segment.outputs.create_values(capacity_);
    }
  }

  void classify_frames(const InputFrame* frames, size_t count, const BatchOutputs& out) override {
    for (size_t first = 0; first < count; first += size_t(capacity_)) {
      const size_t row_count = std::min(count - first, size_t(capacity_));
      for (size_t row = 0; row < row_count; ++row) {
        const InputFrame& input = frames[first + row];
        if (input.on_device) throw std::invalid_argument("Memory::device requires an Engine");
        contrast_[row] = cpu::preprocess(input.frame, input.box, program_.recipe,
                                         input_.get_row<char>(row), threads_);
      }
      run_program(row_count);
      write_outputs(first, row_count, out);
    }
  }

 private:
  const Tensor& get_logits() const { return activations_.back(); }
  const Tensor& get_features() const { return activations_.end()[-2]; }

  Tensor allocate_tensor(std::vector<int64_t> shape, DType dtype = DType::float32) {
    Tensor tensor;
    tensor.row_bytes = size_t(
        std::accumulate(shape.begin(), shape.end(), get_element_size(dtype), std::multiplies()));
    tensor.shape = std::move(shape);
    if (dtype == DType::uint8) tensor.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
    if (dtype == DType::float16) tensor.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
    const size_t byte_count = size_t(capacity_) * tensor.row_bytes;
    if ((allocated_bytes_ += int64_t(byte_count)) > max_buffer_bytes) {
      throw ModelError("the tensors of " + std::to_string(capacity_) +
                       " frames exceed the limit of 2 GB: lower `max_batch_size`");
    }
    // calloc leaves the pages of unused rows untouched, so they cost no memory.
    tensor.memory = {std::calloc(std::max<size_t>(byte_count, 1), 1), std::free};
    if (!tensor.memory) throw std::bad_alloc();
    return tensor;
  }

  void allocate_tensors(const Model& model) {
    const Recipe& recipe = program_.recipe;
    std::vector<int64_t> shape{recipe.height, recipe.width};
    shape.insert(recipe.layout == Layout::nchw ? shape.begin() : shape.end(),
                 recipe.get_channel_count());
    input_ = allocate_tensor(shape, recipe.dtype);
    for (const NativeLayer& layer : program_.layers) {
      layer_inputs_.push_back(allocate_tensor(layer.input_shape));
      layer_outputs_.push_back(allocate_tensor(layer.output_shape));
    }
    for (const cpu::DenseLayer& layer : program_.stack) {
      activations_.push_back(allocate_tensor({layer.input_count}));
    }
    if (program_.stack.empty()) activations_.push_back(allocate_tensor({model.feature_count}));
    activations_.push_back(allocate_tensor({model.class_count}));
    stack_rows_.resize(activations_.size());
  }

  // Takes `graph` by value, to free it as soon as ONNX Runtime has parsed it.
  Segment& open_session(std::string graph) {
    const auto create_session = [&](const char* setting) {
      Ort::SessionOptions options;
      options.SetIntraOpNumThreads(threads_);
      options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);  // failures are reported as exceptions
      // Its threads would otherwise keep spinning between a camera's frames.
      options.AddConfigEntry("session.force_spinning_stop", "1");
      options.AddConfigEntry("session.load_model_format", "ONNX");
      options.AddConfigEntry(setting, "1");
      return Ort::Session(environment_, graph.data(), graph.size(), options);
    };
    // Either setting prevents saturation in a quantized graph; see lcsdk/adapters/onnx_runtime.py.
    try {
      segments_.push_back({create_session("session.x64quantprecision"), {}, {}});
    } catch (const Ort::Exception&) {
      segments_.push_back({create_session("session.disable_quant_qdq"), {}, {}});
    }
    return segments_.back();
  }

  void open_segment(size_t index) {
    auto& [session, inputs, outputs] = open_session(std::move(program_.segments[index]));
    const Ort::AllocatorWithDefaultOptions allocator;
    for (size_t n = 0; n < session.GetInputCount(); ++n) {
      const std::string name = session.GetInputNameAllocated(n, allocator).get();
      const bool is_image = index == 0 || name == EngineBindings::input_name;
      inputs.add_tensor(name, is_image ? input_ : layer_outputs_[index - 1]);
    }
    if (index < layer_inputs_.size()) {
      if (session.GetOutputCount() != 1) throw ModelError("a segment must have one output");
      outputs.add_tensor(session.GetOutputNameAllocated(0, allocator).get(), layer_inputs_[index]);
    } else if (!program_.stack.empty()) {
      outputs.add_tensor(activations_name, activations_.front());
    } else {
      if (program_.head.empty()) outputs.add_tensor(EngineBindings::logits_name, get_logits());
      if (get_features().row_bytes)
        outputs.add_tensor(EngineBindings::features_name, get_features());
    }
  }

  void run_program(size_t row_count) try {
    const size_t batch_index = (has_fixed_batch_ ? size_t(capacity_) : row_count) - 1;
    for (size_t index = 0; index < segments_.size(); ++index) {
      const bool follows_layer = index > 0 && index <= program_.layers.size();
      for (size_t row = 0; follows_layer && row < row_count; ++row) {
        program_.layers[index - 1].run(layer_inputs_[index - 1].get_row(row),
                                       layer_outputs_[index - 1].get_row(row), threads_);
      }
      auto& [session, inputs, outputs] = segments_[index];
      session.Run(run_options_, inputs.name_pointers.data(), inputs.values[batch_index].data(),
                  inputs.names.size(), outputs.name_pointers.data(),
                  outputs.values[batch_index].data(), outputs.names.size());
    }
    for (size_t row = 0; !program_.stack.empty() && row < row_count; ++row) {
      for (size_t n = 0; n < stack_rows_.size(); ++n) stack_rows_[n] = activations_[n].get_row(row);
      cpu::run_dense_layers(program_.stack.data(), int(program_.stack.size()), stack_rows_.data(),
                            threads_);
    }
  } catch (const Ort::Exception& error) {
    throw ModelError(std::string("ONNX Runtime cannot run the graph: ") + error.what());
  }

  // Writes the engine's first `row_count` rows to `out`, from row `first` on.
  void write_outputs(size_t first, size_t row_count, const BatchOutputs& out) const {
    const auto read_matrix = [&](const Tensor& tensor, void* copy) {
      if (copy) {
        std::copy_n(tensor.get_row<char>(0), row_count * tensor.row_bytes,
                    static_cast<char*>(copy) + first * tensor.row_bytes);
      }
      return Matrix::dense(tensor.get_row(0), DType::float32, int64_t(row_count), tensor.shape[0]);
    };
    const auto& [index, score, known, blank] = out.decisions;
    cpu::decide(read_matrix(get_logits(), out.logits), rule_,
                {index + first, score + first, known + first, blank ? blank + first : nullptr},
                read_matrix(get_features(), out.features), 1, contrast_.data());
  }

  Program program_;
  const Rule rule_;
  const int threads_, capacity_;
  const bool has_fixed_batch_;
  int64_t allocated_bytes_ = 0;
  Tensor input_;
  std::vector<Tensor> layer_inputs_, layer_outputs_;
  std::vector<Tensor> activations_;  // each stack layer's input, or the features; then the logits
  std::vector<float*> stack_rows_;
  std::vector<float> contrast_;
  Ort::Env environment_{ORT_LOGGING_LEVEL_FATAL, "lcsdk"};
  Ort::RunOptions run_options_;
  std::vector<Segment> segments_;
};

}  // namespace

std::unique_ptr<Backend> open_cpu_backend(Program program, const Model& model, const Rule& rule,
                                          const RecognizerOptions& options) try {
  return std::make_unique<CpuBackend>(std::move(program), model, rule, options);
} catch (const Ort::Exception& error) {
  throw ModelError(std::string("ONNX Runtime cannot load the graph: ") + error.what());
}

}  // namespace lcsdk::runtime
