# Finds the compiler and the libraries, or stops with the one command that installs what is missing.

# What is looked for, its package under apt, and its package under dnf.
set(tools "a C compiler|gcc libc6-dev|gcc" "pkg-config|pkg-config|pkgconf-pkg-config")
set(core_libraries
    "openssl>=3|libssl-dev|openssl-devel"
    "libzstd>=1.4.8|libzstd-dev|libzstd-devel"
    "jansson|libjansson-dev|jansson-devel"
    "libcurl>=7.68|libcurl4-openssl-dev|libcurl-devel"
    "libxxhash>=0.8|libxxhash-dev|xxhash-devel")
set(hub_libraries "sqlite3|libsqlite3-dev|sqlite-devel" "expat|libexpat1-dev|expat-devel")

function(column variable index)
    list(TRANSFORM ARGN REPLACE "(.*)\\|(.*)\\|(.*)" "\\${index}")
    set(${variable} ${ARGN} PARENT_SCOPE)
endfunction()

function(stop_for_lack_of)
    column(names 1 ${ARGN})
    list(JOIN names ", " names)
    find_program(SPARROW_INSTALLER NAMES apt-get dnf)
    if(SPARROW_INSTALLER MATCHES "apt-get$")
        column(packages 2 ${ARGN})
        set(command "sudo apt-get update && sudo apt-get install -y")
    elseif(SPARROW_INSTALLER)
        column(packages 3 ${ARGN})
        set(command "sudo dnf install -y")
    else()
        message(FATAL_ERROR "Sparrow needs ${names}. Install them with their headers.")
    endif()
    # Containers run as root, and have no sudo.
    execute_process(COMMAND id -u OUTPUT_VARIABLE user OUTPUT_STRIP_TRAILING_WHITESPACE)
    if(user STREQUAL "0")
        string(REPLACE "sudo " "" command "${command}")
    endif()
    list(JOIN packages " " packages)
    # CMake wraps every line that is not indented.
    message(FATAL_ERROR "Sparrow needs ${names}. Run this, then try again:\n"
                        "  ${command} ${packages}\n")
endfunction()

set(missing "")

include(CheckLanguage)
check_language(C)
if(CMAKE_C_COMPILER)
    enable_language(C)
else()
    # Or the next attempt would not look again.
    unset(CMAKE_C_COMPILER CACHE)
    list(GET tools 0 row)
    list(APPEND missing "${row}")
endif()

find_package(PkgConfig QUIET)
if(NOT PKG_CONFIG_FOUND)
    list(GET tools 1 row)
    stop_for_lack_of(${missing} "${row}" ${core_libraries} ${hub_libraries})
endif()

foreach(row ${core_libraries} ${hub_libraries})
    column(wanted 1 "${row}")
    string(REGEX MATCH "^[^>]+" name "${wanted}")
    pkg_check_modules(WITH_${name} QUIET "${wanted}")
    if(NOT WITH_${name}_FOUND)
        pkg_check_modules(OLD_${name} QUIET ${name})
        if(OLD_${name}_FOUND)
            message(FATAL_ERROR "Sparrow needs ${wanted}, and this system has "
                "${OLD_${name}_VERSION}. Put a newer one on PKG_CONFIG_PATH, or use Debian 12, "
                "Ubuntu 22.04 or later.")
        endif()
        list(APPEND missing "${row}")
    endif()
endforeach()
if(missing)
    stop_for_lack_of(${missing})
endif()

find_package(Threads REQUIRED)
column(core_modules 1 ${core_libraries})
column(hub_modules 1 ${hub_libraries})
pkg_check_modules(CORE REQUIRED IMPORTED_TARGET ${core_modules})
pkg_check_modules(HUB REQUIRED IMPORTED_TARGET ${hub_modules})
