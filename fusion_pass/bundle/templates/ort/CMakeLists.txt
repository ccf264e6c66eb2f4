cmake_minimum_required(VERSION 3.18)
project(fusion_pass_bundle LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

# ONNX Runtime's releases and its packages each lay their files out in their own way.
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h
  PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(NOT ONNXRUNTIME_INCLUDE OR NOT ONNXRUNTIME_LIBRARY)
  message(FATAL_ERROR "Set CMAKE_PREFIX_PATH to the folder with ONNX Runtime's include and lib.")
endif()

add_executable(run run.cpp)
target_include_directories(run SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(run PRIVATE ${ONNXRUNTIME_LIBRARY})
# A conda package brings a newer libstdc++ than the compiler's, which it finds at run time.
target_link_options(run PRIVATE LINKER:--allow-shlib-undefined)
