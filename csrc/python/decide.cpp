#include "lcsdk/decide.h"

#include <array>
#include <optional>

#include "common/scores.h"
#include "python/conversions.h"

namespace lcsdk::python {
namespace {

using Table = std::optional<py::array_t<float, py::array::c_style>>;

// Releasing and reacquiring the GIL costs more than deciding fewer elements than this.
constexpr int64_t min_elements_to_release_gil = 1 << 14;

const float* read_table(const Table& table, int64_t element_count, const char* name) {
  if (table && table->size() != element_count) {
    throw std::invalid_argument(std::string(name) + " must have " + std::to_string(element_count) +
                                " elements; got " + describe_array(*table));
  }
  return table ? table->data() : nullptr;
}

Statistics read_statistics(int64_t class_count, int64_t feature_count, const Table& bias,
                           const Table& inverse_distances, const Table& feature_mean,
                           const Table& neighbours, const StandardizerPairs& parts) {
  const int64_t count = neighbours ? neighbours->shape(0) : 0;
  return create_statistics(
      class_count, feature_count, count,
      {read_table(bias, class_count, "bias"),
       read_table(inverse_distances, class_count * class_count, "inverse_distances"),
       read_table(feature_mean, feature_count, "feature_mean"),
       read_table(neighbours, count * feature_count, "neighbours")},
      parts);
}

// py::array_t's constructor allocates vectors for the shape and strides, which adds up to a tenth
// of the time of a call with one row.
template <class T>
py::array_t<T> create_vector(Py_intptr_t size) {
  const auto& api = py::detail::npy_api::get();
  PyObject* array = api.PyArray_NewFromDescr_(api.PyArray_Type_, py::dtype::of<T>().release().ptr(),
                                              1, &size, nullptr, nullptr, 0, nullptr);
  if (!array) throw py::error_already_set();
  return py::reinterpret_steal<py::array_t<T>>(array);
}

py::tuple decide(const py::array& logits, double threshold, std::string_view score, bool masking,
                 const std::optional<py::array>& features,
                 const std::optional<Statistics>& statistics, int threads) {
  const Matrix logit_matrix = read_matrix(logits, "logits");
  const Matrix feature_matrix = features ? read_matrix(*features, "features") : Matrix{};
  const Rule rule{parse_score(score), threshold, masking, statistics.value_or(Statistics{})};
  auto indices = create_vector<int64_t>(logit_matrix.row_count);
  auto scores = create_vector<double>(logit_matrix.row_count);
  auto accepted = create_vector<bool>(logit_matrix.row_count);
  const Decisions out{indices.mutable_data(), scores.mutable_data(), accepted.mutable_data()};
  {
    std::optional<py::gil_scoped_release> gil_release;
    if (logit_matrix.row_count * (logit_matrix.column_count + feature_matrix.column_count) >=
        min_elements_to_release_gil)
      gil_release.emplace();
    cpu::decide(logit_matrix, rule, out, feature_matrix, threads);
  }
  return py::make_tuple(std::move(indices), std::move(scores), std::move(accepted));
}

// For an engine's outputs, in which -inf is an error. Returns a tuple per row.
py::list decide_frames(const py::array& logits, const py::array& features,
                       const std::vector<float>& contrast, const Rule& rule) {
  const Matrix logit_matrix = read_matrix(logits, "logits");
  if (size_t(logit_matrix.row_count) != contrast.size()) {
    throw std::invalid_argument("contrast must have " + std::to_string(logit_matrix.row_count) +
                                " elements, one per row of logits; got " +
                                std::to_string(contrast.size()));
  }
  const size_t count = contrast.size();
  std::vector<int64_t> index(count);
  std::vector<double> score(count);
  const auto flags = std::make_unique<bool[]>(2 * count);
  const Decisions out{index.data(), score.data(), flags.get(), flags.get() + count};
  cpu::decide(logit_matrix, rule, out, read_matrix(features, "features"), 1, contrast.data());
  py::list decisions(count);
  for (size_t i = 0; i < count; ++i) {
    decisions[i] = py::make_tuple(index[i], score[i], out.known[i], out.blank[i]);
  }
  return decisions;
}

}  // namespace

void export_decide(py::module_& module) {
  // The struct points into the four tables, so it keeps them alive.
  py::class_<Statistics>(module, "Statistics")
      .def(py::init(&read_statistics), py::arg("classes"), py::arg("features"),
           py::arg("bias").noconvert(), py::arg("inverse_distances").noconvert(),
           py::arg("feature_mean").noconvert(), py::arg("neighbours").noconvert(), py::arg("parts"),
           py::keep_alive<1, 4>(), py::keep_alive<1, 5>(), py::keep_alive<1, 6>(),
           py::keep_alive<1, 7>());
  py::class_<Rule>(module, "Rule")
      .def(py::init([](std::string_view score, double threshold, float min_contrast,
                       const std::optional<Statistics>& statistics, int64_t background_index) {
             return Rule{
                 parse_score(score), threshold,       false, statistics.value_or(Statistics{}),
                 min_contrast,       background_index};
           }),
           py::arg("score"), py::arg("threshold"), py::arg("min_contrast"), py::arg("statistics"),
           py::arg("background_index") = -1, py::keep_alive<1, 5>());
  module.def("decide_frames", decide_frames);
  module.def("needs_features",
             [](std::string_view name) { return needs_features(parse_score(name)); });
  module.def("decide", decide);
}

}  // namespace lcsdk::python
