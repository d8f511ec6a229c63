cmake_minimum_required(VERSION 3.26)  # pip fetches a CMake where the system's is older
project(trimtab LANGUAGES CXX)

option(TRIMTAB_TESTS "Build the C++ tests" OFF)
option(TRIMTAB_WERROR "Treat warnings, and register spills, as errors" OFF)
option(TRIMTAB_CUDA "Build the cuda kernels" ON)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "trimtab runs on Linux only")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/Dependencies.cmake)

add_library(trimtab_options INTERFACE)
target_include_directories(trimtab_options INTERFACE include src)
target_compile_options(trimtab_options INTERFACE
  -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${TRIMTAB_WERROR}>:-Werror>)
target_link_libraries(trimtab_options INTERFACE trimtab::torch)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER engine_sources EXCLUDE REGEX "/src/(api|bindings|kernels/cpu/isa)/[^/]*$")
add_library(trimtab_portable OBJECT ${engine_sources})
target_link_libraries(trimtab_portable PRIVATE trimtab_options nlohmann_json::nlohmann_json trimtab::openmp)

# The engine is linked as objects in a fixed order, portable code first and then ever wider
# instruction sets. Where an inline function is compiled more than once the linker keeps the first
# copy, and that one has to run on every processor; from an archive it would take them in any order.
add_library(trimtab INTERFACE)
target_link_libraries(trimtab INTERFACE
  $<TARGET_OBJECTS:trimtab_portable> trimtab_portable trimtab_options
  $<LINK_ONLY:trimtab::openmp> ${CMAKE_DL_LIBS})

file(GLOB isa_sources CONFIGURE_DEPENDS src/kernels/cpu/isa/*.cpp)
function(add_isa name capability)
  add_library(trimtab_${name} OBJECT ${isa_sources})
  target_link_libraries(trimtab_${name} PRIVATE trimtab_options)
  target_compile_definitions(trimtab_${name} PRIVATE
    TRIMTAB_ISA=${name} CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  target_compile_options(trimtab_${name} PRIVATE -fno-math-errno -ffp-contract=fast -Wno-psabi ${ARGN})
  set(isas ${isas} ${name} PARENT_SCOPE)
  target_link_libraries(trimtab INTERFACE $<TARGET_OBJECTS:trimtab_${name}> trimtab_${name})
endfunction()
add_isa(baseline DEFAULT)  # NEON on Arm
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC's generic tuning would split each unaligned 256-bit load in two.
  add_isa(avx2 AVX2 -mavx2 -mfma -mf16c -mtune=haswell)
  # GCC 12 takes the undefined vectors in its own AVX-512 headers for uninitialised ones.
  add_isa(avx512 AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
endif()

include(cmake/Cuda.cmake)
set_source_files_properties(src/kernels/kernel_set.cpp PROPERTIES
  COMPILE_DEFINITIONS TRIMTAB_CUDA=$<TARGET_EXISTS:trimtab_cuda>)

file(GLOB binding_sources CONFIGURE_DEPENDS src/bindings/*.cpp)
nanobind_add_module(_engine NB_STATIC NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_engine PRIVATE trimtab nlohmann_json::nlohmann_json)

# The package checks this against the torch that is installed, before it loads the extension.
file(WRITE ${CMAKE_BINARY_DIR}/torch_version.txt ${TORCH_VERSION})
install(TARGETS _engine LIBRARY DESTINATION trimtab)
install(FILES ${CMAKE_BINARY_DIR}/torch_version.txt DESTINATION trimtab)

include(cmake/Package.cmake)

if(TRIMTAB_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
