# What cmake --install installs. None of it needs Python.

include(GNUInstallDirs)

set_target_properties(sparrow PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
install(TARGETS sparrow sparrow_cli)
install(FILES include/sparrow.h TYPE INCLUDE)

# Its paths are relative to the file, so that they hold under any --prefix and DESTDIR.
set(pkgconfig_folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH to_headers ${pkgconfig_folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(packaging/sparrow.pc.in sparrow.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/sparrow.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# The man page is made by running the command.
if(NOT CMAKE_CROSSCOMPILING AND NOT SPARROW_SANITIZE)
    set(script ${PROJECT_SOURCE_DIR}/packaging/make-man-page)
    add_custom_command(OUTPUT sparrow.1 DEPENDS sparrow_cli ${script} VERBATIM
                       COMMAND ${script} $<TARGET_FILE:sparrow_cli> sparrow.1)
    add_custom_target(man_page ALL DEPENDS sparrow.1)
    install(FILES ${PROJECT_BINARY_DIR}/sparrow.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()
