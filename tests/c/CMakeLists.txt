# Each test_*.c is a program, in the folder of the layer that it tests. Any of them may use helpers/.
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

file(GLOB tests CONFIGURE_DEPENDS */test_*.c)
file(GLOB helpers CONFIGURE_DEPENDS helpers/*.c)

add_library(test_helpers STATIC ${helpers})
target_include_directories(test_helpers PUBLIC helpers)
target_compile_definitions(test_helpers PUBLIC GOLDEN_FOLDER="${PROJECT_SOURCE_DIR}/tests/golden")
target_link_libraries(test_helpers PUBLIC sparrow_command PkgConfig::CMOCKA)

foreach(source ${tests})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE test_helpers)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endforeach()

# These see only the public header and the shared library, as a user's program does.
add_executable(example_actor ${PROJECT_SOURCE_DIR}/examples/actor.c)
add_executable(job_trainer ../soak/job_trainer.c)
add_executable(sized_jobs ../soak/sized_jobs.c)
add_executable(compat_part ../compat/part.c)
foreach(program example_actor job_trainer sized_jobs compat_part)
    target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/include)
    target_link_libraries(${program} PRIVATE sparrow)
endforeach()

add_dependencies(test_jobs_restarts sparrow_cli example_actor)
target_compile_definitions(test_jobs_restarts PRIVATE
    SPARROW_COMMAND="$<TARGET_FILE:sparrow_cli>"
    EXAMPLE_ACTOR="$<TARGET_FILE:example_actor>")
