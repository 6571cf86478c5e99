add_executable(bench_fleet fleet.c cases.c)
target_link_libraries(bench_fleet PRIVATE sparrow_command)

add_executable(bench_ledger throughput.c)
target_link_libraries(bench_ledger PRIVATE sparrow_command)

add_executable(bench_hub real_hub.c crowd.c)
target_link_libraries(bench_hub PRIVATE sparrow_command)

add_executable(bench_shares shares.c)
target_link_libraries(bench_shares PRIVATE sparrow_command)

add_executable(bench_sleeper sleeper.c)
target_link_libraries(bench_sleeper PRIVATE sparrow_core)
