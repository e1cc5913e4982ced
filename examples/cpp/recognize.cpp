// Prints the label and score of each BGR frame on standard input.
#include <lcsdk/recognizer.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: recognize BUNDLE WIDTH HEIGHT < frames");
  auto recognizer = lcsdk::Recognizer::load(argv[1]);

  const int width = std::stoi(argv[2]), height = std::stoi(argv[3]);
  std::vector<uint8_t> pixels(size_t(3) * width * height);
  const auto frame = lcsdk::Frame::packed(pixels.data(), lcsdk::Pixels::bgr, width, height);
  while (std::cin.read(reinterpret_cast<char*>(pixels.data()), pixels.size())) {
    const lcsdk::Result result = recognizer.classify_frame(frame);
    std::cout << (result.known ? result.label : "unknown") << '\t' << result.score << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
