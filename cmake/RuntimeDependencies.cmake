# Defines lcsdk::runtime_dependencies if all of them are found. The argument is QUIET or REQUIRED.
# The installed package includes this file too.
function(lcsdk_find_runtime_dependencies requirement)
  # Not their CMake packages, which are missing or incomplete in several distributions.
  string(REPLACE QUIET "" required ${requirement})
  find_library(LCSDK_ONNXRUNTIME_LIBRARY onnxruntime ${required})
  find_library(LCSDK_ZIP_LIBRARY zip ${required})
  find_path(LCSDK_ZIP_INCLUDE_DIR zip.h ${required})
  find_package(OpenSSL ${requirement} COMPONENTS Crypto)
  if(TARGET lcsdk::runtime_dependencies OR NOT (LCSDK_ONNXRUNTIME_LIBRARY AND LCSDK_ZIP_LIBRARY
                                                AND LCSDK_ZIP_INCLUDE_DIR AND OpenSSL_FOUND))
    return()
  endif()
  add_library(lcsdk::runtime_dependencies INTERFACE IMPORTED GLOBAL)
  target_include_directories(lcsdk::runtime_dependencies INTERFACE
    ${LCSDK_ZIP_INCLUDE_DIR} ${OPENSSL_INCLUDE_DIR})
  target_link_libraries(lcsdk::runtime_dependencies INTERFACE
    ${LCSDK_ONNXRUNTIME_LIBRARY} ${LCSDK_ZIP_LIBRARY} ${OPENSSL_CRYPTO_LIBRARY})
  # conda-forge's libraries use its own libstdc++, which may be newer than the compiler's. The
  # program finds that one at run time, beside them.
  target_link_options(lcsdk::runtime_dependencies INTERFACE LINKER:--allow-shlib-undefined)
endfunction()
