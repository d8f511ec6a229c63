# The C++ package: libtrimtab, its headers and its CMake files, inside the Python package.

include(CMakePackageConfigHelpers)

file(GLOB api_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/api/*.cpp)
add_library(trimtab_library SHARED ${api_sources})
target_link_libraries(trimtab_library PRIVATE trimtab nlohmann_json::nlohmann_json)
target_compile_features(trimtab_library INTERFACE cxx_std_20)
set_target_properties(trimtab_library PROPERTIES OUTPUT_NAME trimtab EXPORT_NAME trimtab
  INSTALL_RPATH "$ORIGIN/../../torch/lib;$ORIGIN/../../torch.libs")

set(package_dir trimtab/lib/cmake/trimtab)
install(TARGETS trimtab_library EXPORT trimtab
  LIBRARY DESTINATION trimtab/lib INCLUDES DESTINATION trimtab/include)
install(DIRECTORY include/ DESTINATION trimtab/include)
install(EXPORT trimtab NAMESPACE trimtab:: FILE trimtabConfig.cmake DESTINATION ${package_dir})

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
write_basic_package_version_file(trimtabConfigVersion.cmake
  VERSION ${version} COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/trimtabConfigVersion.cmake DESTINATION ${package_dir})
