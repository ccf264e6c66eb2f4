cmake_minimum_required(VERSION 3.18)
project(fusion_pass_bundle LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(OpenVINO REQUIRED COMPONENTS Runtime OPTIONAL_COMPONENTS Threading)

add_executable(run run.cpp)
target_link_libraries(run PRIVATE openvino::runtime)

# An extension suits only the release of OpenVINO that it was built with, so it comes as source.
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/extension.cpp)
  add_library(fusion_pass_op MODULE extension.cpp)
elseif(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/cpu_op.cpp)
  add_library(fusion_pass_op MODULE cpu_op.cpp)
  target_link_directories(fusion_pass_op PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(fusion_pass_op PRIVATE fusion_pass openvino::threading)
endif()
if(TARGET fusion_pass_op)
  target_compile_definitions(fusion_pass_op PRIVATE IMPLEMENT_OPENVINO_EXTENSION_API)
  target_link_libraries(fusion_pass_op PRIVATE openvino::runtime)
endif()
