cmake_minimum_required(VERSION 3.18)
project(fusewright VERSION 0.1.0 LANGUAGES C)

option(FW_TESTS "Build the C tests" OFF)
option(FW_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FW_WERROR "Treat warnings as errors" OFF)
option(FW_PYTHON "Build the Python binding, and install no C library" OFF)
option(FW_FUZZ "Build the fuzzers, with Clang" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow $<$<BOOL:${FW_WERROR}>:-Werror>)
if(FW_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
if(FW_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.h kernels/*.cuh)
string(REPLACE ";" "|" kernel_list "${kernel_files}")
add_custom_command(
  OUTPUT embedded.c
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${kernel_list}" -DOUTPUT=embedded.c -P
          ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_files} cmake/embed.cmake
  VERBATIM)

find_package(Threads REQUIRED)
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
add_library(objects OBJECT ${library_sources} ${PROJECT_BINARY_DIR}/embedded.c)
target_include_directories(objects PUBLIC include src kernels tools)
target_compile_definitions(objects PUBLIC _GNU_SOURCE=1)
target_link_libraries(objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

add_library(npy STATIC tools/npy_read.c tools/npy_values.c)
target_link_libraries(npy PUBLIC internals)
add_executable(fusewright-run tools/run.c)
target_link_libraries(fusewright-run PRIVATE npy)
add_executable(launch EXCLUDE_FROM_ALL bench/launch.c)
target_link_libraries(launch PRIVATE internals)

# What the project's own programs link: the library with its private headers.
add_library(internals STATIC)
target_link_libraries(internals PUBLIC objects)

if(FW_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.c)
  Python_add_library(_native MODULE WITH_SOABI ${binding_sources})
  # PyTorch ships dlpack.h. An isolated build has no PyTorch, and gets it from apache-tvm-ffi.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE python_path)
  find_path(DLPACK_FOLDER dlpack.h PATHS ${python_path} NO_DEFAULT_PATH REQUIRED
            PATH_SUFFIXES torch/include/ATen tvm_ffi/include/dlpack)
  target_include_directories(_native SYSTEM PRIVATE ${DLPACK_FOLDER})
  target_link_libraries(_native PRIVATE internals)
  target_compile_definitions(_native PRIVATE FW_PACKAGE_VERSION="${PROJECT_VERSION}")
  install(TARGETS _native DESTINATION fusewright)
  install(DIRECTORY tasks DESTINATION fusewright PATTERN __pycache__ EXCLUDE)
  install(TARGETS fusewright-run DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  include(cmake/libraries.cmake)
endif()

if(FW_FUZZ)
  foreach(reader graph npy plan)
    add_executable(fuzz_${reader} tests/fuzz/${reader}.c)
    target_link_libraries(fuzz_${reader} PRIVATE npy -fsanitize=fuzzer)
  endforeach()
endif()

if(FW_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/c/test_*.c)
  foreach(source IN LISTS test_sources)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_include_directories(${name} PRIVATE kernels/common kernels/cpu)
    target_link_libraries(${name} PRIVATE internals)
    target_compile_definitions(${name} PRIVATE TESTS_FOLDER="${PROJECT_SOURCE_DIR}/tests")
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT FUSEWRIGHT_CACHE=${PROJECT_BINARY_DIR}/cache)
  endforeach()
  add_library(mock_driver SHARED tests/c/mock_driver.c)
  target_include_directories(mock_driver PRIVATE include src kernels)
  target_compile_definitions(mock_driver PRIVATE _GNU_SOURCE=1)
  set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                               LIBRARY_OUTPUT_DIRECTORY mock)
  target_link_libraries(test_replay PRIVATE mock_driver)
  # The mock must win over a real driver in LD_LIBRARY_PATH.
  target_link_options(test_replay PRIVATE LINKER:--disable-new-dtags)
  target_link_options(test_allocations PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc)
endif()
