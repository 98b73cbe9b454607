cmake_minimum_required(VERSION 3.20)
project(allotrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options(-Wall -Wextra)

set(ALLOTRACE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
if(ALLOTRACE_SANITIZE)
  add_compile_options(-fsanitize=${ALLOTRACE_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${ALLOTRACE_SANITIZE})
endif()

file(GLOB engine_sources CONFIGURE_DEPENDS allotrace/native/engine/*.cpp)
add_library(allotrace_engine SHARED ${engine_sources})
install(TARGETS allotrace_engine LIBRARY DESTINATION allotrace/native)
