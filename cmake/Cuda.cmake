# Builds the cuda kernel set as trimtab_cuda, where a working nvcc 12 or later is found. The set
# uses no torch header and links CUDA's runtime statically, so it needs neither a CUDA build of
# torch to compile nor a driver to load.

file(GLOB cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cu)

if(TRIMTAB_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(TRIMTAB_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # and PTX of 90, for later cards
  endif()
  enable_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER_LOADED OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  if(TRIMTAB_CUDA STREQUAL "REQUIRED")
    message(FATAL_ERROR "TRIMTAB_CUDA is REQUIRED, but no working nvcc 12 or later was found")
  endif()
  message(STATUS "Building without the cuda kernels: a GPU will run the aten set")
  return()
endif()

set(refuse_spills -Xptxas=--warn-on-spills,--warning-as-error)

add_library(trimtab_cuda STATIC ${cuda_sources})
target_include_directories(trimtab_cuda PRIVATE include src)
target_compile_definitions(trimtab_cuda PRIVATE TRIMTAB_PLATFORM=card)
target_compile_options(trimtab_cuda PRIVATE --expt-relaxed-constexpr
  "$<$<BOOL:${TRIMTAB_WERROR}>:--Werror=all-warnings;${refuse_spills}>")
set_target_properties(trimtab_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(trimtab INTERFACE trimtab_cuda)
