# The test programs again as NAME_sanitized, under AddressSanitizer and UndefinedBehaviorSanitizer.
#
# A file takes twice as long to compile that way. So those that mostly call ATen or handle JSON keep
# their usual objects, in which only the heap's own functions are checked.

set(TRIMTAB_UNWATCHED
  "api|fit|kernels/(aten|check)|model/families|pretrained|run/|runtime/communicator|checkpoint/(checkpoint|manifest|safetensors|shard)"
  CACHE STRING "A regular expression for what the sanitizers leave out, from src/ on")

function(add_watched name)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  target_link_libraries(${name} PRIVATE trimtab_options nlohmann_json::nlohmann_json doctest::doctest)
  target_compile_options(${name} PRIVATE ${sanitizers} -Og -g1 -D_GLIBCXX_ASSERTIONS)
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# The same sources and settings as `original`.
function(add_watched_copy original)
  get_target_property(sources ${original} SOURCES)
  add_watched(${original}_watched ${sources})
  foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS INCLUDE_DIRECTORIES)
    set_property(TARGET ${original}_watched APPEND PROPERTY ${property} $<TARGET_PROPERTY:${original},${property}>)
  endforeach()
endfunction()

set(watched ${engine_sources})
list(FILTER watched EXCLUDE REGEX "/src/(${TRIMTAB_UNWATCHED})")
add_watched(portable_watched ${watched})
target_link_libraries(portable_watched PRIVATE trimtab::openmp)
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/kernels/kernel_set.cpp PROPERTIES
  COMPILE_DEFINITIONS TRIMTAB_CUDA=0)
set(engine_objects $<TARGET_OBJECTS:portable_watched>
  "$<FILTER:$<TARGET_OBJECTS:trimtab_portable>,INCLUDE,/src/(${TRIMTAB_UNWATCHED})>")

# The instruction sets have one source, so only the widest that this machine runs is watched.
file(READ /proc/cpuinfo processor)
foreach(isa IN LISTS isas)
  if(isa STREQUAL "baseline" OR processor MATCHES " ${isa}")
    set(widest ${isa})
  endif()
endforeach()
add_watched_copy(trimtab_${widest})
# Watching the scope of each vector would keep it out of the registers.
target_compile_options(trimtab_${widest}_watched PRIVATE -O2 -fno-sanitize-address-use-after-scope)
foreach(isa IN LISTS isas)
  list(APPEND engine_objects $<TARGET_OBJECTS:trimtab_${isa}$<$<STREQUAL:${isa},${widest}>:_watched>>)
endforeach()

# fibers.cpp still handles a misaligned access, and the fibers' stacks go unwatched.
add_watched_copy(cuda_on_host)
target_compile_options(cuda_on_host_watched PRIVATE -fsanitize-recover=alignment --param=asan-stack=0)
set_source_files_properties(emulation/fibers.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=address)
add_watched_copy(allocation_tests_objects)

add_custom_target(sanitized)
function(add_sanitized name)
  add_executable(${name}_sanitized EXCLUDE_FROM_ALL)
  target_link_libraries(${name}_sanitized PRIVATE test_support ${ARGN} ${engine_objects} trimtab::openmp ${CMAKE_DL_LIBS})
  # Where a kernel randomises 32 bits of an address, GCC 12's sanitizer can collide with a PIE.
  target_link_options(${name}_sanitized PRIVATE ${sanitizers} -no-pie)
  add_dependencies(${name}_sanitized portable_watched trimtab_${widest}_watched ${name})
  add_dependencies(sanitized ${name}_sanitized)
  add_test(NAME ${name}_sanitized COMMAND ${name}_sanitized CONFIGURATIONS Sanitized)
  set_tests_properties(${name}_sanitized PROPERTIES ENVIRONMENT GOMP_SPINCOUNT=3000)
endfunction()
add_sanitized(engine_tests engine_tests_objects)
add_sanitized(kernel_tests kernel_tests_objects cuda_on_host_watched)
add_sanitized(allocation_tests allocation_tests_objects_watched)
set_target_properties(allocation_tests_objects_watched PROPERTIES CXX_VISIBILITY_PRESET default)
set_target_properties(allocation_tests_sanitized PROPERTIES ENABLE_EXPORTS ON)
