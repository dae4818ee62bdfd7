# Builds the CPU library. The GPU's kernels are compiled at run time and need nothing from here.
cmake_minimum_required(VERSION 3.20)
project(tidegate LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Scratch memory is reused under several types, and sums of products are meant to fuse.
add_compile_options(-Wall -Wextra -fno-strict-aliasing -ffp-contract=fast -fno-math-errno)

set(KERNELS ${PROJECT_SOURCE_DIR}/src/tidegate/kernels)
set(SOURCES ${KERNELS}/cpu/csrc)
include_directories(${KERNELS})

# scikit-build-core names its own interpreter. A build by hand takes the checkout's, which has gguf.
if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)

# -P keeps the script's folder off the import path, where its neighbours would hide packages of the same name.
add_custom_command(
  OUTPUT tables.h
  COMMAND ${Python_EXECUTABLE} -P ${KERNELS}/quant/tables.py tables.h
  DEPENDS ${KERNELS}/quant/tables.py)
add_custom_target(tables DEPENDS tables.h)

set(LIBRARY_SOURCES attention.cpp delta_net.cpp exports.cpp host_cache.cpp library.cpp mailbox_server.cpp
                    norm_and_topk.cpp quantize_q8_0.cpp thread_pool.cpp)
list(TRANSFORM LIBRARY_SOURCES PREPEND ${SOURCES}/)
add_library(tidegate_cpu MODULE ${LIBRARY_SOURCES})
target_link_libraries(tidegate_cpu PRIVATE Threads::Threads)

# Only the kernels get an instruction set's flags, so the library loads on any processor and chooses there.
function(add_instruction_set name)
  string(TOUPPER ${name} upper_name)
  add_library(${name} OBJECT ${SOURCES}/kernels.cpp)
  add_dependencies(${name} tables)
  target_include_directories(${name} PRIVATE ${PROJECT_BINARY_DIR})
  target_compile_definitions(${name} PRIVATE TG_${upper_name} TG_KERNELS=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(tidegate_cpu PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mbmi2 -mtune=skylake)
  add_instruction_set(avx512 -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c -mbmi2 -mtune=icelake-server)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS tidegate_cpu LIBRARY DESTINATION tidegate/kernels/cpu)
