find_package(doctest CONFIG QUIET)
if(NOT doctest_FOUND)
  include(FetchContent)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  set(DOCTEST_NO_INSTALL ON)
  FetchContent_Declare(doctest GIT_REPOSITORY https://github.com/doctest/doctest.git GIT_TAG v2.4.12 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(doctest)
endif()

add_library(test_support OBJECT main.cpp support.cpp)
target_link_libraries(test_support PUBLIC trimtab_options doctest::doctest)

function(add_test_program name)
  add_library(${name}_objects OBJECT ${ARGN})
  target_link_libraries(${name}_objects PRIVATE trimtab_options doctest::doctest)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${name}_objects test_support trimtab)
  add_test(NAME ${name} COMMAND ${name})
  # As the Python package does: long spins make a test many times slower on a busy machine.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT GOMP_SPINCOUNT=3000)
endfunction()

add_test_program(engine_tests
  compile_test.cpp data_test.cpp layout_test.cpp planner_test.cpp streams_test.cpp verifier_test.cpp
  fit_test.cpp gpu_kernels_test.cpp parts_test.cpp timeline_test.cpp
  trainer_test.cpp ${PROJECT_SOURCE_DIR}/src/api/trainer.cpp)
target_link_libraries(engine_tests_objects PRIVATE nlohmann_json::nlohmann_json)

# The cuda set's own sources, as C++ on stand-ins for CUDA. It needs no nvcc.
add_library(cuda_on_host OBJECT ${cuda_sources} emulation/fibers.cpp emulation_test.cpp)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
target_include_directories(cuda_on_host PRIVATE emulation)
target_compile_definitions(cuda_on_host PRIVATE TRIMTAB_PLATFORM=host)
target_compile_options(cuda_on_host PRIVATE -O1 -fsanitize=alignment -fno-strict-aliasing
  -Wno-unknown-pragmas)
target_link_libraries(cuda_on_host PRIVATE trimtab_options doctest::doctest)

add_test_program(kernel_tests
  attention_test.cpp bounds_test.cpp doctor_test.cpp formulas_test.cpp fusion_test.cpp kernels_test.cpp
  matmul_test.cpp recurrence_test.cpp emulation/cuda_only_ops.cpp)
target_link_libraries(kernel_tests PRIVATE cuda_on_host)
target_compile_options(kernel_tests_objects PRIVATE -O0)  # quicker to build, and its time goes to the kernels

if(TARGET trimtab_cuda)
  add_test(NAME spills_are_refused COMMAND ${CMAKE_CUDA_COMPILER} -arch=sm_80 -cubin ${refuse_spills}
    ${CMAKE_CURRENT_SOURCE_DIR}/spilling_kernel.cu)
  set_tests_properties(spills_are_refused PROPERTIES PASS_REGULAR_EXPRESSION "error *: Registers are spilled")
endif()

# A program of its own, because it replaces malloc.
add_test_program(allocation_tests allocation_test.cpp)
set_target_properties(allocation_tests PROPERTIES ENABLE_EXPORTS ON)
set_target_properties(allocation_tests_objects PROPERTIES CXX_VISIBILITY_PRESET default)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
include(Sanitized.cmake)

# The readers are built again with sanitizers, and without torch. For a long run: fuzz_readers COUNT SEED
set(readers core/checksum.cpp core/file.cpp
  checkpoint/checkpoint.cpp checkpoint/manifest.cpp checkpoint/safetensors.cpp checkpoint/shard.cpp)
list(TRANSFORM readers PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_executable(fuzz_readers fuzz_readers.cpp ${readers})
target_include_directories(fuzz_readers PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(fuzz_readers PRIVATE
  _GLIBCXX_ASSERTIONS TRIMTAB_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_compile_options(fuzz_readers PRIVATE
  $<TARGET_PROPERTY:trimtab_options,INTERFACE_COMPILE_OPTIONS> ${sanitizers} -O1 -g1 -UNDEBUG)
target_link_options(fuzz_readers PRIVATE ${sanitizers} -no-pie)
target_link_libraries(fuzz_readers PRIVATE nlohmann_json::nlohmann_json)
add_test(NAME fuzz_readers COMMAND fuzz_readers 800 1)
