cmake_minimum_required(VERSION 3.18)
project(normfuse LANGUAGES CXX)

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

find_package(Python COMPONENTS Interpreter REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(tvm_ffi CONFIG REQUIRED)
find_package(OpenMP)

add_library(normfuse_cpu MODULE csrc/binding.cpp csrc/dispatch.cpp csrc/schedule.cpp
  csrc/schedule_groups.cpp csrc/schedule_layers.cpp)
set_target_properties(normfuse_cpu PROPERTIES SUFFIX .so)
target_link_libraries(normfuse_cpu PRIVATE tvm_ffi::header)
if(NOT CMAKE_CROSSCOMPILING)  # the one that was found is this machine's
  target_link_libraries(normfuse_cpu PRIVATE tvm_ffi::shared)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(normfuse_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

# The kernels' one source, compiled into the namespace `isa` with that instruction set's flags.
function(add_instruction_set isa)
  add_library(${isa} OBJECT csrc/kernels.cpp csrc/group_kernels.cpp csrc/layer_kernels.cpp
    csrc/scaled_kernels.cpp)
  string(TOUPPER ${isa} ISA)
  target_compile_definitions(${isa} PRIVATE NORMFUSE_ISA=${isa} NORMFUSE_${ISA})
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(normfuse_cpu PRIVATE ${isa})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon)
endif()

install(TARGETS normfuse_cpu LIBRARY DESTINATION normfuse)
