// The state of a Recognizer.
#pragma once

#include <mutex>

#include "runtime/backend.h"

namespace lcsdk {

class Recognizer::Implementation : public runtime::LoadedModel {
 public:
  explicit Implementation(LoadedModel loaded) : LoadedModel(std::move(loaded)) {}

  std::mutex backend_mutex;
};

}  // namespace lcsdk
