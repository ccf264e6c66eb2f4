cmake_minimum_required(VERSION 3.18)
project(fusion_pass LANGUAGES CXX)

option(FUSION_PASS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(FUSION_PASS_AVX512 "On x86, add the AVX-512 builds" ON)
# emulated512 is a slow build with AVX-512's tile shapes, for tests.
set(FUSION_PASS_SETS "portable;avx2;avx512;avx512bf16" CACHE STRING "The CPU kernel's builds")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "The kernels use GCC's vector extensions: build with GCC or Clang.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)
if(FUSION_PASS_SANITIZE)
  add_compile_options(-g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

set(kernels ${CMAKE_CURRENT_SOURCE_DIR}/fusion_pass/kernels)
include_directories(${kernels})
add_library(fusion_pass MODULE
  ${kernels}/cpu/choice.cpp
  ${kernels}/cpu/device.cpp
  ${kernels}/cpu/plan.cpp
  ${kernels}/cpu/run.cpp
  ${kernels}/cpu/call.cpp
  ${kernels}/cpu/packed.cpp
  ${kernels}/cuda/cache.cpp
  ${kernels}/cuda/compiler.cpp
  ${kernels}/cuda/driver.cpp
  ${kernels}/cuda/features.cpp
  ${kernels}/cuda/gpu.cpp
  ${kernels}/cuda/offline.cpp
  ${kernels}/cuda/plan.cpp
  ${kernels}/cuda/run.cpp
  ${kernels}/cuda/source.cpp
  ${kernels}/cuda/call.cpp
  ${kernels}/binding/attributes.cpp
  ${kernels}/binding/bind.cpp
  ${kernels}/binding/bind_step.cpp
  ${kernels}/binding/operand.cpp
  ${kernels}/binding/calls.cpp
  ${kernels}/ort/attributes_v1.cpp
  ${kernels}/ort/providers.cpp
  ${kernels}/ort/register.cpp)
target_link_libraries(fusion_pass PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(fusion_pass PROPERTIES PREFIX lib SUFFIX .so)
if(NOT APPLE)
  # ONNX Runtime unloads the library with the last SessionOptions that named it, while sessions
  # and threads may still hold its code.
  target_link_options(fusion_pass PRIVATE -Wl,-z,nodelete)
endif()

# Each row of the op's table of operands becomes an initialiser in schema.h.
set(table ${CMAKE_CURRENT_SOURCE_DIR}/fusion_pass/op/operands.txt)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(STRINGS ${table} rows REGEX "^[a-z]")
list(TRANSFORM rows REPLACE " +" "\", \"")
list(JOIN rows "\"},\n{\"" rows)
file(CONFIGURE OUTPUT operands.inc CONTENT "{\"${rows}\"},\n")
target_include_directories(fusion_pass PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# The CUDA kernels are compiled on first use, so the library carries their source.
file(GLOB device_files RELATIVE ${kernels} CONFIGURE_DEPENDS ${kernels}/cuda/device/*.cuh)
foreach(name problem.h step.h cuda/arguments.h cuda/variant.h ${device_files})
  file(READ ${kernels}/${name} text)
  string(APPEND embedded_files "{\"${name}\", R\"embedded(${text})embedded\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernels}/${name})
endforeach()
configure_file(${kernels}/cuda/embedded.cpp.in embedded.cpp @ONLY)
target_sources(fusion_pass PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)

# Add the plainest first: of two copies of an inline function, the linker keeps the first.
function(add_instruction_set name)
  if(NOT name IN_LIST FUSION_PASS_SETS)
    return()
  endif()
  string(TOUPPER ${name} flag)
  target_compile_definitions(fusion_pass PRIVATE FUSION_PASS_${flag})
  add_library(${name} OBJECT ${kernels}/cpu/kernel.cpp)
  target_compile_definitions(${name} PRIVATE INSTRUCTION_SET=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(fusion_pass PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable)
add_instruction_set(emulated512 -DEMULATE_512)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  include(CheckCXXCompilerFlag)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("int main() { asm(\"{vex} vpdpbusd %ymm0, %ymm0, %ymm0\"); }" has_vnni)
  if(has_vnni)
    list(APPEND avx2 -DASSEMBLES_AVX_VNNI)
  endif()
  add_instruction_set(avx2 ${avx2})
  check_cxx_compiler_flag(-mavx512bf16 has_bf16)
  if(FUSION_PASS_AVX512)
    add_instruction_set(avx512 ${avx512})
  endif()
  if(FUSION_PASS_AVX512 AND has_bf16)
    add_instruction_set(avx512bf16 ${avx512} -mavx512bf16)
  endif()
endif()

install(TARGETS fusion_pass LIBRARY DESTINATION fusion_pass/kernels)
