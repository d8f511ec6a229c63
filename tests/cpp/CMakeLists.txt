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
