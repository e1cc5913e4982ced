// A synthetic model that replaces an inference engine: it classifies red, green and blue 16 x 16
// images.
#pragma once

#include <numeric>

constexpr int input_size = 16, class_count = 3;

inline void run_model(const float* planes, float* logits) {
  constexpr int area = input_size * input_size;
  const float total_sum = std::accumulate(planes, planes + 3 * area, 0.0f);
  for (int c = 0; c < class_count; ++c) {
    const float channel_sum = std::accumulate(planes + c * area, planes + (c + 1) * area, 0.0f);
    logits[c] = (15 * channel_sum - 5 * total_sum) / area + 0.01f * float(2 - c);
  }
}
