cmake_minimum_required(VERSION 3.18)
project(fusewright LANGUAGES C)

option(FW_TESTS "Build the C tests" OFF)
option(FW_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(FW_WERROR "Treat warnings as errors" OFF)
option(FW_PYTHON "Build the Python binding" OFF)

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

file(GLOB kernel_files CONFIGURE_DEPENDS kernels/*/*.h kernels/*/*.cuh)
string(REPLACE ";" "|" kernel_list "${kernel_files}")
add_custom_command(
  OUTPUT embedded.c
  COMMAND ${CMAKE_COMMAND} "-DSOURCES=${kernel_list}" -DOUTPUT=embedded.c -P
          ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_files} cmake/embed.cmake
  VERBATIM)

find_package(Threads REQUIRED)
file(GLOB library_sources CONFIGURE_DEPENDS src/*/*.c)
add_library(fusewright STATIC ${library_sources} ${PROJECT_BINARY_DIR}/embedded.c)
target_include_directories(fusewright PUBLIC include src kernels)
target_compile_definitions(fusewright PUBLIC _GNU_SOURCE=1)
target_link_libraries(fusewright PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

if(FW_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.c)
  add_library(_native MODULE ${binding_sources})
  set_target_properties(_native PROPERTIES PREFIX "" SUFFIX ".abi3.so")
  target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000)
  target_link_libraries(_native PRIVATE fusewright Python::Module)
  install(TARGETS _native DESTINATION fusewright)
  install(DIRECTORY tasks DESTINATION fusewright PATTERN __pycache__ EXCLUDE)
endif()

if(FW_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/c/test_*.c)
  foreach(source IN LISTS test_sources)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_include_directories(${name} PRIVATE kernels/common kernels/cpu)
    target_link_libraries(${name} PRIVATE fusewright)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT FUSEWRIGHT_CACHE=${PROJECT_BINARY_DIR}/cache)
  endforeach()
endif()
