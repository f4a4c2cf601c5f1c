// Prints, for each round, the CPU microseconds of a step in C and in each ONNX file that is named.
#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <ctime>
#include <functional>
#include <memory>

#include "policy.h"

constexpr int kRounds = 9, kSteps = 10000;
policy_input input = {{0.0f, 0.1f, 0.02f, -0.3f}};

// At its best: one thread, and tensors that are made and bound once.
std::function<void()> onnx_step(Ort::Env& env, const char* file) {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  auto session = std::make_shared<Ort::Session>(env, file, options);
  auto binding = std::make_shared<Ort::IoBinding>(*session);
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  const int64_t shape[] = {1, 4};
  binding->BindInput(session->GetInputNames()[0].c_str(),
                     Ort::Value::CreateTensor(memory, input.observation, 4, shape, 2));
  binding->BindOutput(session->GetOutputNames()[0].c_str(), memory);
  return [=] { session->Run(Ort::RunOptions(nullptr), *binding); };
}

int main(int argc, char** argv) {
  Ort::Env env;
  policy_state state = {};
  policy_output output;
  std::vector<std::function<void()>> steps = {[&] { policy_step(&state, &input, &output); }};
  for (int i = 1; i < argc; i++) steps.push_back(onnx_step(env, argv[i]));
  for (int round = 0; round < kRounds; round++) {
    for (auto& step : steps) {
      const std::clock_t start = std::clock();
      for (int i = 0; i < kSteps; i++) {
        input.observation[i % 4] = (i % 101 - 50) / 100.0f;
        step();
      }
      std::printf("%f ", 1e6 * (std::clock() - start) / CLOCKS_PER_SEC / kSteps);
    }
    std::puts("");
  }
}
