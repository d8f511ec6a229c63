# Builds the cuda kernel set as trimtab_cuda. The set uses no torch header and links CUDA's runtime
# statically, so it needs neither a CUDA build of torch to compile nor a driver to load.

file(GLOB cuda_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cu)
if(NOT TRIMTAB_CUDA)
  return()
endif()

# The compiler is the one named by CUDACXX, or else that of NVIDIA's wheels, or else the system's.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
  OUTPUT_VARIABLE cuda_wheels OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
string(CONCAT cuda_remedy "pip fetches one unless --no-build-isolation is given; CUDACXX names another. "
  "To go without, and run the slower aten kernels on a GPU: pip install -Ccmake.define.TRIMTAB_CUDA=OFF")
if("$ENV{CUDACXX}" STREQUAL "")
  if(cuda_wheels)
    find_program(CMAKE_CUDA_COMPILER nvcc PATHS ${cuda_wheels}/bin NO_DEFAULT_PATH)
  endif()
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "The cuda kernels need nvcc 12 or later, and none was found. ${cuda_remedy}")
  endif()
endif()

if(cuda_wheels AND CMAKE_CUDA_COMPILER STREQUAL "${cuda_wheels}/bin/nvcc")
  # This nvcc is as old as the pinned torch, and may meet a later GCC or glibc.
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -allow-unsupported-compiler -Xcompiler=-include,before_cuda.h")
  if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT CMAKE_CXX_COMPILER_ARG1)
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  # It looks for its libraries in lib64, and the wheels have them in lib. The environment serves
  # CMake's trials of the compiler, which would cut a flag's path at a space.
  set(wheel_options -I${CMAKE_CURRENT_LIST_DIR})
  set(wheel_libraries ${cuda_wheels}/lib)
  string(JOIN : includes ${CMAKE_CURRENT_LIST_DIR} $ENV{CPATH})
  string(JOIN : libraries ${wheel_libraries} $ENV{LIBRARY_PATH})
  set(ENV{CPATH} ${includes})
  set(ENV{LIBRARY_PATH} ${libraries})
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # and PTX of 90, for later cards
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "The cuda kernels need nvcc 12 or later, but ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. ${cuda_remedy}")
endif()

set(refuse_spills -Xptxas=--warn-on-spills,--warning-as-error)

add_library(trimtab_cuda STATIC ${cuda_sources})
target_include_directories(trimtab_cuda PRIVATE include src)
target_link_directories(trimtab_cuda INTERFACE ${wheel_libraries})
target_compile_definitions(trimtab_cuda PRIVATE TRIMTAB_PLATFORM=gpu)
target_compile_options(trimtab_cuda PRIVATE --expt-relaxed-constexpr ${wheel_options}
  "$<$<BOOL:${TRIMTAB_WERROR}>:--Werror=all-warnings;${refuse_spills}>")
set_target_properties(trimtab_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(trimtab INTERFACE trimtab_cuda)
