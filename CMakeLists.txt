cmake_minimum_required(VERSION 3.18...4.0)
project(samebit LANGUAGES CXX)

option(SAMEBIT_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The bits depend on the first two: the compiler may neither fuse nor reorder arithmetic.
set(options -fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
if(SAMEBIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  list(APPEND options ${sanitizers} -O1 -g1 -DSAMEBIT_SANITIZE)
endif()

set(runtime kernels/cpu/runtime)
nanobind_add_module(_native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS
  ${runtime}/attention_ops.cpp
  ${runtime}/bindings.cpp
  ${runtime}/buffers.cpp
  ${runtime}/device.cpp
  ${runtime}/exchange.cpp
  ${runtime}/expert_ops.cpp
  ${runtime}/forward_ops.cpp
  ${runtime}/instruction_sets.cpp
  ${runtime}/low_rank_ops.cpp
  ${runtime}/memory.cpp
  ${runtime}/output_ops.cpp
  ${runtime}/quantize.cpp
  ${runtime}/recurrent_ops.cpp
  ${runtime}/thread_pool.cpp)
target_compile_options(_native PRIVATE ${options})
target_link_options(_native PRIVATE ${sanitizers})
target_link_libraries(_native PRIVATE Threads::Threads)

# Only these objects may hold instructions that the baseline CPU lacks.
function(add_kernels source instruction_set register_bytes)
  set(name ${instruction_set}_${source})
  add_library(${name} OBJECT kernels/cpu/compute/${source}.cpp)
  target_compile_definitions(${name} PRIVATE
    SAMEBIT_KERNELS=${name} SAMEBIT_REGISTER_BYTES=${register_bytes})
  target_compile_options(${name} PRIVATE ${options} ${ARGN})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_integer_kernels)
  add_kernels(quantized_kernels ${ARGN})
  add_kernels(int8_cache_kernels ${ARGN})
endfunction()

set(dot -DSAMEBIT_DOT_PRODUCT)
add_kernels(kernels portable 16)
add_integer_kernels(portable 16)
add_kernels(recurrent_kernels portable 16)
add_kernels(tensor_core_kernels portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(kernels avx2 32 ${avx2})
  add_kernels(kernels avx512 64 ${avx512})
  add_kernels(kernels avx512_bf16 64 ${avx512} -mavx512bf16 -DSAMEBIT_BF16)
  add_integer_kernels(avx2 32 ${avx2})
  add_integer_kernels(avx_vnni 32 ${avx2} -mavxvnni ${dot})
  add_integer_kernels(avx512 64 ${avx512})
  add_integer_kernels(avx512_vnni 64 ${avx512} -mavx512vnni ${dot})
  add_kernels(recurrent_kernels avx2 32 ${avx2})
  add_kernels(recurrent_kernels avx512 64 ${avx512})
  add_kernels(tensor_core_kernels avx2 32 ${avx2})
  add_kernels(tensor_core_kernels avx512 64 ${avx512})
else()
  add_integer_kernels(dotprod 16 -march=armv8.2-a+dotprod ${dot})
endif()

install(TARGETS _native LIBRARY DESTINATION samebit/kernels/cpu)
