// Runs a file from `policyserve export --format onnx`, and compares it with its proof.
// Usage: replay policy.onnx
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

using nlohmann::json;

// A batch of one row.
template <typename T>
Ort::Value tensor(const json& numbers, std::vector<int64_t> shape) {
  shape.insert(shape.begin(), 1);
  auto value = Ort::Value::CreateTensor<T>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
  std::transform(numbers.begin(), numbers.end(), value.template GetTensorMutableData<T>(),
                 [](const json& number) { return static_cast<T>(number.get<double>()); });
  return value;
}

const std::map<std::string, decltype(&tensor<float>)> makers = {
    {"float32", tensor<float>}, {"float64", tensor<double>},  {"bool", tensor<bool>},
    {"int8", tensor<int8_t>},   {"uint8", tensor<uint8_t>},   {"int16", tensor<int16_t>},
    {"int32", tensor<int32_t>}, {"uint16", tensor<uint16_t>}, {"int64", tensor<int64_t>},
};

int main(int argc, char** argv) {
  if (argc != 2) return std::cerr << "Usage: replay policy.onnx\n", 2;
  std::filesystem::path file = argv[1];
  const json proof = json::parse(std::ifstream(std::filesystem::path(file).replace_extension("proof.json")));
  const int64_t state_size = proof["state_size"];
  const double tolerance = proof["tolerance"];
  Ort::Env env;
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  Ort::Session session(env, file.c_str(), options);

  std::vector<const char*> input_names, output_names;
  for (auto& input : proof["inputs"].items()) input_names.push_back(input.key().c_str());
  for (auto& action : proof["actions"].items()) output_names.push_back(action.key().c_str());
  if (state_size) input_names.push_back("state"), output_names.push_back("next_state");

  int agreed = 0;
  for (auto& episode : proof["episodes"]) {
    auto state = tensor<float>(std::vector<float>(state_size), {state_size});  // zeros start an episode
    for (auto& step : episode["steps"]) {
      std::vector<Ort::Value> inputs;
      for (auto& [name, form] : proof["inputs"].items())
        inputs.push_back(makers.at(form["type"])(step[name], form["shape"]));
      if (state_size) inputs.push_back(std::move(state));
      auto outputs = session.Run(Ort::RunOptions(), input_names.data(), inputs.data(), inputs.size(),
                                 output_names.data(), output_names.size());
      if (state_size) state = std::move(outputs.back());

      auto output = outputs.begin();
      for (auto& [name, form] : proof["actions"].items()) {
        for (size_t i = 0; i < step[name].size(); i++) {
          const double expected = step[name][i];
          const double action = form["type"] == "int64" ? static_cast<double>(output->GetTensorData<int64_t>()[i])
                                                        : output->GetTensorData<float>()[i];
          if (!(std::abs(action - expected) <= tolerance * std::max(1.0, std::abs(expected)))) {
            std::cerr << "After " << agreed << " steps, " << name << " is " << action << ", not " << expected << ".\n";
            return 1;
          }
        }
        ++output;
      }
      agreed++;
    }
  }
  std::cout << "All " << agreed << " actions agree with " << proof["played_by"].get<std::string>() << ".\n";
}
