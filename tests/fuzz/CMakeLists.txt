# Each fuzz_*.c is a libFuzzer program. fuzzing.h says what one must define.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

add_library(fuzzing OBJECT fuzzing.c ../c/helpers/deltas.c ../c/helpers/loopback.c ../c/helpers/synthetic.c ../c/helpers/testing.c)
target_link_libraries(fuzzing PUBLIC sparrow_command PkgConfig::CMOCKA)

# Tracing the paths through xxHash would take most of the time, and lead nowhere.
set_property(SOURCE ../../src/base/hash.c ../../src/base/hash_avx2.c
    TARGET_DIRECTORY sparrow_objects APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)

# Comparisons in the loops over every element are no help either.
file(GLOB kernels ../../src/codec/kernels/*.c)
set_property(SOURCE ${kernels} ../../src/codec/classes.c ../../src/codec/conditioned.c
    ../../src/codec/dense.c ../../src/codec/list.c
    TARGET_DIRECTORY sparrow_objects APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize-coverage=trace-cmp)

file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${targets})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE fuzzing)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
target_link_options(fuzz_wire PRIVATE LINKER:--wrap=address_resolve,--wrap=https_worker_submit)
