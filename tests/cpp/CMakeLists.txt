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
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support trimtab)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_test_program(engine_tests
  compile_test.cpp data_test.cpp kernels_test.cpp layout_test.cpp planner_test.cpp verifier_test.cpp)
# A program of its own, because it replaces malloc.
add_test_program(allocation_tests allocation_test.cpp)
set_target_properties(allocation_tests PROPERTIES ENABLE_EXPORTS ON CXX_VISIBILITY_PRESET default)

# The readers are built again with sanitizers, and without torch. For a long run: fuzz_readers COUNT SEED
set(readers core/checksum.cpp core/file.cpp
  checkpoint/checkpoint.cpp checkpoint/manifest.cpp checkpoint/safetensors.cpp checkpoint/shard.cpp)
list(TRANSFORM readers PREPEND ${PROJECT_SOURCE_DIR}/src/)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_executable(fuzz_readers fuzz_readers.cpp ${readers})
target_include_directories(fuzz_readers PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(fuzz_readers PRIVATE
  _GLIBCXX_ASSERTIONS TRIMTAB_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_compile_options(fuzz_readers PRIVATE
  $<TARGET_PROPERTY:trimtab_options,INTERFACE_COMPILE_OPTIONS> ${sanitizers} -O1 -g1 -UNDEBUG)
# Where a kernel randomises 32 bits of an address, GCC 12's sanitizer can collide with a PIE.
target_link_options(fuzz_readers PRIVATE ${sanitizers} -no-pie)
target_link_libraries(fuzz_readers PRIVATE nlohmann_json::nlohmann_json)
add_test(NAME fuzz_readers COMMAND fuzz_readers 800 1)
