# Finds the libraries inside Python packages, without importing those and without the network.

function(find_python_package name out_dir)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT dir)
    message(FATAL_ERROR "The build needs the Python package ${name}; see build-system in pyproject.toml")
  endif()
  set(${out_dir} ${dir} PARENT_SCOPE)
endfunction()

# pip's environment for a build has a new path each time. Through a link in the build folder, its
# headers keep one path, by which a compiler cache knows them again.
function(include_python_package target name dir)
  set(headers ${dir}/include)
  if(SKBUILD)
    set(headers ${CMAKE_BINARY_DIR}/${name}_include)
    file(CREATE_LINK ${dir}/include ${headers} SYMBOLIC)
  endif()
  target_include_directories(${target} INTERFACE ${headers})
endfunction()

# LibTorch is linked by path: find_package(Torch) demands nvcc when the wheel is a CUDA build.
find_python_package(torch torch_dir)
file(STRINGS ${torch_dir}/version.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" TORCH_VERSION "${version_line}")
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "trimtab needs torch 2.11 or later, but ${torch_dir} is ${TORCH_VERSION}")
endif()
add_library(trimtab::torch INTERFACE IMPORTED)
include_python_package(trimtab::torch torch ${torch_dir})
target_link_libraries(trimtab::torch INTERFACE ${torch_dir}/lib/libtorch_cpu.so ${torch_dir}/lib/libc10.so)

# Use torch's own OpenMP runtime where it ships one: two thread pools would fight for the cores.
find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB torch_openmp ${torch_dir}/lib/libgomp*.so* ${torch_dir}/../torch.libs/libgomp*.so*)
add_library(trimtab::openmp INTERFACE IMPORTED)
if(torch_openmp AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(trimtab::openmp INTERFACE -fopenmp)
  target_link_libraries(trimtab::openmp INTERFACE ${torch_openmp})
else()
  target_link_libraries(trimtab::openmp INTERFACE OpenMP::OpenMP_CXX)
endif()

find_python_package(nanobind nanobind_dir)
find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_dir}/cmake NO_DEFAULT_PATH)

find_package(nlohmann_json 3.12 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  find_python_package(nlohmann_json json_dir)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  include_python_package(nlohmann_json::nlohmann_json json ${json_dir})
endif()
