# What pip installs beside the Python files.

install(TARGETS sparrow DESTINATION sparrowrl)
install(TARGETS sparrow_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
if(NOT SPARROW_BUNDLE)
    return()
endif()

# The command takes every library statically, since auditwheel would otherwise put a Python script
# in its place. libsparrow takes OpenSSL and libcurl so, with their symbols hidden from Python's own. Debian's
# other archives are not position-independent: auditwheel copies their shared libraries in.
target_compile_definitions(sparrow_objects PRIVATE SPARROW_BUNDLE)
target_sources(sparrow_cli PRIVATE packaging/old_glibc.c)
target_link_options(sparrow_cli PRIVATE LINKER:--as-needed)
target_link_options(sparrow PRIVATE LINKER:--as-needed)

# Sets `package` to the Debian package that holds a file, and `release` to its name and version.
function(find_origin file)
    file(REAL_PATH ${file} file)
    execute_process(COMMAND dpkg-query --search ${file} OUTPUT_VARIABLE owner
                    COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCH "^[^:]+" package "${owner}")
    execute_process(COMMAND dpkg-query --show "-f=\${source:Package} \${Version}\n" ${package}
                    OUTPUT_VARIABLE releases COMMAND_ERROR_IS_FATAL ANY)
    string(REGEX MATCH "^[^\n]+" release "${releases}")
    set(package ${package} PARENT_SCOPE)
    set(release "${release}" PARENT_SCOPE)
endfunction()

set(licences ${SKBUILD_METADATA_DIR}/licenses/bundled)
set(is_command "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
set(releases "")
foreach(group CORE HUB)
    set(linked "")
    foreach(name ${${group}_STATIC_LIBRARIES})
        # Every manylinux system has these.
        if(name MATCHES "^(c|dl|gcc|gcc_s|m|pthread)$")
            list(APPEND linked ${name})
            continue()
        endif()
        # make wheel builds this one, and puts it first on PKG_CONFIG_PATH.
        if(name STREQUAL "curl")
            list(PREPEND linked ${WITH_libcurl_PREFIX}/lib/libcurl.a)
            file(STRINGS ${WITH_libcurl_PREFIX}/release release)
            list(APPEND releases "${release}")
            install(FILES ${WITH_libcurl_PREFIX}/copyright DESTINATION ${licences} RENAME curl.txt)
            continue()
        endif()
        find_library(ARCHIVE_${name} lib${name}.a REQUIRED)
        if(name MATCHES "^(ssl|crypto)$")
            list(APPEND linked ${ARCHIVE_${name}})
        else()
            list(APPEND linked "$<IF:${is_command},${ARCHIVE_${name}},${name}>")
        endif()
        find_origin(${ARCHIVE_${name}})
        list(APPEND releases "${release}")
        string(REGEX MATCH "^[^ ]+" source "${release}")
        file(REAL_PATH /usr/share/doc/${package}/copyright licence)
        install(FILES ${licence} DESTINATION ${licences} RENAME ${source}.txt)
    endforeach()
    set_target_properties(PkgConfig::${group} PROPERTIES INTERFACE_LINK_LIBRARIES "${linked}")
endforeach()

list(REMOVE_DUPLICATES releases)
list(JOIN releases "\n" releases)
file(WRITE ${PROJECT_BINARY_DIR}/VERSIONS "${releases}\n")
install(FILES ${PROJECT_BINARY_DIR}/VERSIONS DESTINATION ${licences})
