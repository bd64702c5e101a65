# Builds the examples against an installed Fusewright: cmake -S . -B build -DCMAKE_PREFIX_PATH=...
cmake_minimum_required(VERSION 3.18)
project(fusewright_examples LANGUAGES C)
find_package(fusewright 0.1 REQUIRED)

foreach(example contraction cvae decode logsumexp metropolis voxel_head)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE fusewright::fusewright)
endforeach()
add_executable(saved_plan saved_plan.c)
target_link_libraries(saved_plan PRIVATE fusewright::static)
