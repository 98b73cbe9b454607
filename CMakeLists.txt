cmake_minimum_required(VERSION 3.20)
project(allotrace LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
add_compile_options(-Wall -Wextra)
include_directories(allotrace/native)

set(ALLOTRACE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
if(ALLOTRACE_SANITIZE)
  add_compile_options(-fsanitize=${ALLOTRACE_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${ALLOTRACE_SANITIZE})
elseif(NOT DEFINED CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  # One event passes through a dozen small functions in as many files.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
endif()

file(GLOB engine_sources CONFIGURE_DEPENDS allotrace/native/engine/*.cpp replay/*.cpp replay/models/*.cpp replay/gpu/*.cpp)
add_library(allotrace_engine SHARED ${engine_sources})
install(TARGETS allotrace_engine LIBRARY DESTINATION allotrace/native)

# The recorder reads the interpreter's frames, so it takes Python's headers; it links to neither Python nor CUDA.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import nvidia.cu13; print(*(path + part for path in nvidia.cu13.__path__ for part in ('/include', '/compute-sanitizer/include')), sep=';')"
  OUTPUT_VARIABLE cuda_hints OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
list(APPEND cuda_hints $ENV{CUDA_HOME}/include $ENV{CUDA_HOME}/extras/CUPTI/include /usr/local/cuda/include
     /usr/local/cuda/extras/CUPTI/include $ENV{CUDA_HOME}/compute-sanitizer/include /usr/local/cuda/compute-sanitizer/include)
foreach(header cupti_callbacks.h cuda.h cuda_runtime_api.h crt/host_defines.h nvtx3/nvToolsExt.h sanitizer_callbacks.h)
  # Not cached: pip's build environment is in a new place each time.
  unset(folder)
  find_path(folder ${header} HINTS ${cuda_hints} NO_CACHE REQUIRED)
  list(APPEND cuda_headers ${folder})
endforeach()

find_package(Threads REQUIRED)
file(GLOB_RECURSE recorder_sources CONFIGURE_DEPENDS allotrace/native/recorder/*.cpp)
set(probes ${CMAKE_CURRENT_SOURCE_DIR}/allotrace/native/recorder/deep/probes.ptx)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${probes})
file(READ ${probes} ptx)
file(CONFIGURE OUTPUT probes.ptx.inc CONTENT "R\"ptx(@ptx@)ptx\"" @ONLY)
foreach(name patches helpers)
  set(fatbin ${CMAKE_CURRENT_SOURCE_DIR}/allotrace/native/recorder/kernels/device/${name}.fatbin)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${fatbin})
  file(READ ${fatbin} bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  file(CONFIGURE OUTPUT ${name}.fatbin.inc CONTENT "@bytes@" @ONLY)
endforeach()
add_library(allotrace_recorder SHARED ${recorder_sources})
target_include_directories(allotrace_recorder SYSTEM PRIVATE ${cuda_headers} ${Python_INCLUDE_DIRS})
target_include_directories(allotrace_recorder PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
# The assertions in Python's headers would need its library.
target_compile_definitions(allotrace_recorder PRIVATE NDEBUG)
# The journal's slots are viewed through several types.
target_compile_options(allotrace_recorder PRIVATE -fno-strict-aliasing)
# Every event finds the processor's caches cold. So calls skip the PLT, and small variables share lines and pages.
target_compile_options(allotrace_recorder PRIVATE -fno-plt -fdata-sections)
target_link_options(allotrace_recorder PRIVATE -fdata-sections -Wl,--sort-section=alignment)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(allotrace_recorder PRIVATE -mprfchw)  # or a prefetch for writing is one for reading
endif()
# Other libraries keep pointers to our functions, so we are never unloaded.
target_link_options(allotrace_recorder PRIVATE -Wl,-z,nodelete -Wl,-z,now -Wl,--no-undefined)
target_link_libraries(allotrace_recorder PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS allotrace_recorder LIBRARY DESTINATION allotrace/native)

install(FILES allotrace/hooks/allotrace.pth DESTINATION .)
