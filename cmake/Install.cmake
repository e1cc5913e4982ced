# `cmake --install`: the headers, the libraries, and what find_package(lcsdk) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/lcsdk)

# Each has an export of its own, so that a project that wants only the CPU needs no CUDA toolkit.
foreach(component cpu cuda runtime)
  if(TARGET lcsdk_${component})
    set_target_properties(lcsdk_${component} PROPERTIES EXPORT_NAME ${component})
    install(TARGETS lcsdk_${component} EXPORT lcsdk-${component}
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(EXPORT lcsdk-${component} NAMESPACE lcsdk:: DESTINATION ${package_directory}
            FILE ${component}-targets.cmake)
  endif()
endforeach()
install(DIRECTORY csrc/include/lcsdk TYPE INCLUDE)

write_basic_package_version_file(lcsdk-config-version.cmake COMPATIBILITY SameMinorVersion)
configure_file(cmake/lcsdk-config.cmake.in lcsdk-config.cmake @ONLY)
install(FILES cmake/RuntimeDependencies.cmake
              ${PROJECT_BINARY_DIR}/lcsdk-config.cmake
              ${PROJECT_BINARY_DIR}/lcsdk-config-version.cmake
        DESTINATION ${package_directory})
