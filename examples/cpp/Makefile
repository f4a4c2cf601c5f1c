# PREFIX has conda-forge's onnxruntime-cpp and nlohmann_json.
PREFIX ?= $(CONDA_PREFIX)
CXXFLAGS += -std=c++17 -I$(PREFIX)/include -I$(PREFIX)/include/onnxruntime/core/session
LDLIBS += -L$(PREFIX)/lib -Wl,-rpath,$(PREFIX)/lib -lonnxruntime

replay: replay.cpp
