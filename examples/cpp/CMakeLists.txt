cmake_minimum_required(VERSION 3.22)
project(counting LANGUAGES CXX)

find_package(trimtab 0.1 REQUIRED)

add_executable(counting counting.cpp)
target_link_libraries(counting PRIVATE trimtab::trimtab)
