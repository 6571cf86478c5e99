add_executable(bench_codec entropy.c main.c pair.c peer.c peer_slime.c peer_sparse.c sparrow.c
               trials.c unrelated.c)
target_link_libraries(bench_codec PRIVATE sparrow_core m)
