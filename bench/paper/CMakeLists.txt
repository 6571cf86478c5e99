add_library(paper_scale OBJECT scale.c ../wan/driver.c)
target_include_directories(paper_scale PUBLIC ../wan)
target_link_libraries(paper_scale PUBLIC sparrow_core m)

add_executable(paper_trainer trainer.c)
target_link_libraries(paper_trainer PRIVATE paper_scale)

add_executable(paper_actor actor.c engine.c)
target_link_libraries(paper_actor PRIVATE paper_scale)
target_link_options(paper_actor PRIVATE LINKER:--wrap=patch_add_step)

add_executable(paper_hub hub.c ${PROJECT_SOURCE_DIR}/src/cli/main.c)
target_link_libraries(paper_hub PRIVATE paper_scale sparrow_command)
target_link_options(paper_hub PRIVATE LINKER:--wrap=ledger_step LINKER:--wrap=ledger_deadline)
