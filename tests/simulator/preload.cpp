// `tools/dev simulate` preloads this small library into every process of a command. It loads the
// simulator only into those that use LibTorch, so that shells and other programs are left alone.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>

namespace {

[[noreturn]] void refuse(const char* reason) {
  std::fprintf(stderr, "simulator: %s. Link the program against this checkout's CPU build.\n",
               reason);
  ::_exit(1);
}

bool is_loaded(const char* library) {
  return ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD) != nullptr;
}

void* load_simulator() {
  if (is_loaded("libtorch_cuda.so")) refuse("this program's LibTorch has a real CUDA backend");
  void* simulator = ::dlopen("libzeroshard_simulator.so", RTLD_NOW);
  if (simulator == nullptr) refuse(::dlerror());
  return simulator;
}

// ATen keeps the first CUDA hooks that it finds, so the simulator must be there before `main`.
__attribute__((constructor)) void load_beside_libtorch() {
  if (is_loaded("libtorch_cpu.so")) load_simulator();
}

using Entry = const void* (*)();
Entry entry = nullptr;

}  // namespace

/// Takes the place of the definition in src/kernels/no_cuda.cpp.
extern "C" __attribute__((visibility("default"))) const void* zeroshard_cuda_library() {
  if (entry == nullptr) entry = reinterpret_cast<Entry>(::dlsym(load_simulator(), __func__));
  return entry();
}
