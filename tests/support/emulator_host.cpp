// Serves a build of the library to the tests from inside qemu: see Emulated in relocation.py.
//
//   emulator_host LIBRARY SHARED_FILE
//
// Each line of input names a function of the library, then gives arguments, each as its Python type
// and its value. "call" calls the function, and then whatever that returned. Tensors lie in the
// file.
#include <fcntl.h>
#include <sys/mman.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <unistd.h>

#include <deque>
#include <iostream>
#include <sstream>

namespace ffi = tvm::ffi;

struct Tensor {
  DLTensor view{};
  std::vector<int64_t> sizes;  // the shape, then the strides

  Tensor(std::istream& words, void* memory) {
    int code, bits;
    words >> view.byte_offset >> code >> bits >> view.ndim;
    sizes.resize(2 * view.ndim);
    for (int64_t& size : sizes) words >> size;
    view.data = memory, view.device = {kDLCPU, 0}, view.dtype = {uint8_t(code), uint8_t(bits), 1};
    view.shape = sizes.data(), view.strides = sizes.data() + view.ndim;
  }
};

ffi::Any scalar(const std::string& type, const std::string& value) {
  if (type == "int") return int64_t{std::stoll(value)};
  if (type == "bool") return value == "1";
  if (type == "float") return std::stod(value);
  if (type == "str") return ffi::String(value);
  return nullptr;
}

ffi::Any evaluate(const ffi::Module& library, std::istringstream words, void* memory) {
  std::string name, type, value;
  words >> name;
  ffi::Any result = library->GetFunction(name).value();
  std::deque<Tensor> tensors;
  std::deque<ffi::Any> scalars;
  std::vector<ffi::AnyView> arguments;
  while (words >> type) {
    if (type == "call") {
      const auto function = result.cast<ffi::Function>();
      result = nullptr;
      function.CallPacked(arguments.data(), arguments.size(), &result);
      arguments.clear();
    } else if (type == "Tensor") {
      arguments.push_back(&tensors.emplace_back(words, memory).view);
    } else {
      words >> value;
      arguments.push_back(scalars.emplace_back(scalar(type, value)));
    }
  }
  return result;
}

int main(int, char** argv) {
  const ffi::Module library = ffi::Module::LoadFromFile(argv[1]);
  const int file = open(argv[2], O_RDWR);
  void* memory =
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  for (std::string line; std::getline(std::cin, line);) {
    try {
      const ffi::Any result = evaluate(library, std::istringstream(line), memory);
      const char* truth = result.as<bool>().value_or(false) ? "true" : "";
      std::cout << "ok " << result.as<ffi::String>().value_or(truth) << std::endl;
    } catch (const ffi::Error& error) {
      std::cout << "error " << error.message() << std::endl;
    }
  }
}
