cmake_minimum_required(VERSION 3.18)
project(normfuse LANGUAGES NONE)
find_package(Python COMPONENTS Interpreter REQUIRED)

# A GPU needs no C++, so a machine with no compiler gets the package without this library.
# A compiler that the user names, or one that is found and fails, is still an error.
# scikit-build-core fills an empty CXX with the compiler that built Python, which may be absent.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sysconfig; print(sysconfig.get_config_var('CXX') or '')"
  OUTPUT_VARIABLE pythons OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REGEX REPLACE " .*" "" pythons "${pythons}")
string(REGEX REPLACE " .*" "" named "$ENV{CXX}")
if(NOT CMAKE_CXX_COMPILER AND NOT CMAKE_TOOLCHAIN_FILE AND (NOT named OR named STREQUAL pythons))
  unset(compiler CACHE)
  find_program(compiler NAMES ${named} c++ g++ clang++ PATHS ENV PATH NO_DEFAULT_PATH)
  if(NOT compiler)
    message(WARNING "No C++ compiler was found, so normfuse is installed without its CPU kernels. "
      "The GPU kernels do not need them. `normfuse info` tells how to add them.")
    return()
  endif()
  get_filename_component(usable "${named}" PROGRAM)
  if(NOT usable)
    set(ENV{CXX} "${compiler}")
  endif()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)  # for apache-tvm-ffi's headers
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The kernels spell out their fused multiply-adds, so that a row has the same bits on every path.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)

option(NORMFUSE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
if(NORMFUSE_SANITIZE)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(tvm_ffi CONFIG REQUIRED)

include_directories(csrc)
add_library(normfuse_cpu MODULE csrc/binding/binding.cpp csrc/binding/dispatch.cpp
  csrc/schedule/norms.cpp csrc/schedule/groups.cpp csrc/schedule/layers.cpp csrc/schedule/loss.cpp
  csrc/schedule/transpose.cpp)
set_target_properties(normfuse_cpu PROPERTIES SUFFIX .so)
target_link_libraries(normfuse_cpu PRIVATE tvm_ffi::header)
if(APPLE)
  # apache-tvm-ffi and torch's libomp are loaded first, and give their symbols. A second libomp
  # would end the process, so only a header is taken from Homebrew's or MacPorts'.
  target_link_options(normfuse_cpu PRIVATE "LINKER:-undefined,dynamic_lookup")
  find_path(OMP_INCLUDE omp.h
    PATHS /opt/homebrew/opt/libomp/include /usr/local/opt/libomp/include /opt/local/include/libomp)
  if(OMP_INCLUDE AND CMAKE_CXX_COMPILER_ID MATCHES Clang)
    target_compile_options(normfuse_cpu PRIVATE "SHELL:-Xclang -fopenmp")
    target_include_directories(normfuse_cpu SYSTEM PRIVATE "${OMP_INCLUDE}")
  endif()
else()
  if(NOT CMAKE_CROSSCOMPILING)  # the one that was found is this machine's
    target_link_libraries(normfuse_cpu PRIVATE tvm_ffi::shared)
  endif()
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(normfuse_cpu PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

# The kernels' one source, compiled into the namespace `isa` with that instruction set's flags.
function(add_instruction_set isa)
  add_library(${isa} OBJECT csrc/kernels/norm/float16.cpp csrc/kernels/norm/bfloat16.cpp
    csrc/kernels/norm/float32.cpp csrc/kernels/kernels.cpp csrc/kernels/group_kernels.cpp
    csrc/kernels/layer_kernels.cpp csrc/kernels/loss_kernels.cpp csrc/kernels/scaled_kernels.cpp
    csrc/kernels/elementwise_kernels.cpp)
  string(TOUPPER ${isa} ISA)
  target_compile_definitions(${isa} PRIVATE NORMFUSE_ISA=${isa} NORMFUSE_${ISA})
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(normfuse_cpu PRIVATE ${isa})
endfunction()

# A build runs on any processor. By default it spends its time on the kernels that this one uses.
option(NORMFUSE_PORTABLE "Build for the full speed of every processor" ${CMAKE_CROSSCOMPILING})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(NOT NORMFUSE_PORTABLE)
    include(CheckCXXSourceRuns)
    foreach(feature avx2 avx512f)
      unset(has_${feature} CACHE)  # the build's folder may have come from another machine
      check_cxx_source_runs(
        "int main() { return !__builtin_cpu_supports(\"${feature}\"); }" has_${feature})
    endforeach()
  endif()
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  if(NORMFUSE_PORTABLE OR has_avx512f)
    add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    target_compile_definitions(normfuse_cpu PRIVATE NORMFUSE_HAS_AVX512)
  endif()
  if(has_avx2 AND NOT NORMFUSE_PORTABLE AND NOT NORMFUSE_SANITIZE)
    set(baseline_flags -O1)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()
add_instruction_set(baseline ${baseline_flags})

install(TARGETS normfuse_cpu LIBRARY DESTINATION normfuse)
