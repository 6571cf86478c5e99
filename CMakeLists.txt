cmake_minimum_required(VERSION 3.20)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" release "${version_line}")
project(sparrow VERSION ${release} LANGUAGES NONE)
include(packaging/dependencies.cmake)

option(SPARROW_TESTS "Build the C tests" OFF)
option(SPARROW_BENCH "Build the benchmarks" OFF)
option(SPARROW_FUZZ "Build the libFuzzer targets (needs clang)" OFF)
option(SPARROW_BUNDLE "Bundle the libraries into the wheel, as make wheel does" OFF)
option(SPARROW_WERROR "Treat warnings as errors" OFF)
set(SPARROW_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64 SPARROW_RELEASE="${PROJECT_VERSION}")
add_compile_options(-g -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla)
if(SPARROW_TESTS)
    add_compile_options(-UNDEBUG)
endif()
if(SPARROW_WERROR)
    add_compile_options(-Werror)
endif()
if(SPARROW_SANITIZE)
    add_compile_options(-fsanitize=${SPARROW_SANITIZE} -fno-sanitize-recover=all
                        -fno-omit-frame-pointer)
    add_link_options(-fsanitize=${SPARROW_SANITIZE})
endif()
if(SPARROW_FUZZ)
    add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# Lists the sources of folders under src/.
function(sources_of variable)
    list(TRANSFORM ARGN REPLACE "(.+)" "src/\\1/*.c" OUTPUT_VARIABLE patterns)
    file(GLOB found CONFIGURE_DEPENDS ${patterns})
    set(${variable} ${found} PARENT_SCOPE)
endfunction()

# The library: all that a trainer or an actor needs.
sources_of(core_sources base checkpoint codec codec/kernels protocol net client)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set_source_files_properties(src/base/hash_avx2.c src/codec/kernels/avx2.c
        PROPERTIES COMPILE_OPTIONS "-mavx2;-mbmi;-mbmi2;-mpopcnt")
    set(avx512 avx512f avx512bw avx512dq avx512vl avx512vbmi avx512vbmi2 avx512vpopcntdq bmi bmi2 popcnt)
    list(TRANSFORM avx512 PREPEND -m)
    set_source_files_properties(src/base/hash_avx512.c src/codec/kernels/avx512.c
        PROPERTIES COMPILE_OPTIONS "${avx512}")
else()
    list(FILTER core_sources EXCLUDE REGEX "avx(2|512)\\.c$")
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(FILTER core_sources EXCLUDE REGEX "neon\\.c$")
endif()
add_library(sparrow_objects OBJECT ${core_sources})
target_include_directories(sparrow_objects PUBLIC include src)
target_link_libraries(sparrow_objects PUBLIC PkgConfig::CORE Threads::Threads)

add_library(sparrow SHARED)
target_link_libraries(sparrow PRIVATE sparrow_objects)
target_link_options(sparrow PRIVATE LINKER:--exclude-libs,ALL)

# The same code with its internals in reach, for the command, tests and benchmarks.
add_library(sparrow_core STATIC)
target_link_libraries(sparrow_core PUBLIC sparrow_objects)

# The rest of the command: the hub, and what only it needs.
sources_of(command_sources store bucket delivery ledger hub hub/* sim cli)
list(FILTER command_sources EXCLUDE REGEX "cli/main\\.c$")
add_library(sparrow_command STATIC ${command_sources})
target_link_libraries(sparrow_command PUBLIC sparrow_core PkgConfig::HUB m)

# The status page is built in: each file becomes a list of bytes for src/hub/status/web.c to include.
foreach(name page.html page.js)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/hub/status/${name})
    file(READ src/hub/status/${name} digits HEX)
    string(REGEX REPLACE "(..)" "0x\\1," bytes "${digits}")
    file(CONFIGURE OUTPUT embedded/${name}.bytes CONTENT "${bytes}\n")
endforeach()
target_include_directories(sparrow_command PRIVATE ${PROJECT_BINARY_DIR}/embedded)

add_executable(sparrow_cli src/cli/main.c)
set_target_properties(sparrow_cli PROPERTIES OUTPUT_NAME sparrow)
target_link_libraries(sparrow_cli PRIVATE sparrow_command)

if(SKBUILD)
    include(packaging/wheel.cmake)
else()
    include(packaging/system.cmake)
endif()

if(SPARROW_TESTS)
    enable_testing()
    add_subdirectory(tests/c)
endif()

# Each folder under bench/ that has a CMakeLists.txt is one benchmark.
if(SPARROW_BENCH)
    file(GLOB benchmarks CONFIGURE_DEPENDS bench/*/CMakeLists.txt)
    foreach(benchmark ${benchmarks})
        get_filename_component(folder ${benchmark} DIRECTORY)
        add_subdirectory(${folder})
    endforeach()
endif()

if(SPARROW_FUZZ)
    add_subdirectory(tests/fuzz)
endif()
