add_executable(wan_line line.c)
foreach(client publisher follower fetcher)
    add_executable(wan_${client} ${client}.c driver.c)
    target_link_libraries(wan_${client} PRIVATE sparrow_core)
endforeach()

add_executable(wan_forger follower.c driver.c ${PROJECT_SOURCE_DIR}/tests/soak/forgery.c)
target_link_libraries(wan_forger PRIVATE sparrow_core)
target_link_options(wan_forger PRIVATE LINKER:--wrap=gradual_open,--wrap=block_encode)
