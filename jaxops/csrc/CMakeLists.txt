# Builds the optional CPU kernels and the CUDA launcher. NVRTC compiles the CUDA kernels at run time.
cmake_minimum_required(VERSION 3.24)
project(jaxops LANGUAGES NONE)
option(JAXOPS_KERNELS "Compile the kernels, where there is a compiler" ON)

set(compiler "${CMAKE_CXX_COMPILER}")
if(NOT compiler)
  include(CheckLanguage)
  check_language(CXX)
  set(compiler "${CMAKE_CXX_COMPILER}")
  # check_language keeps only the first word of CXX="ccache g++", so let enable_language look again.
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
endif()
if(NOT JAXOPS_KERNELS OR NOT compiler OR WIN32)
  message(WARNING "jaxops is built without compiled kernels, which need GCC or Clang.")
  return()
endif()
enable_language(CXX)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include_directories(SYSTEM "${jaxlib}/include")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")  # -O3 compiles more slowly and runs no faster
add_compile_options(-fwrapv -Wno-psabi)

# The process may already hold an older libstdc++ than the compiler's, as under conda. So each
# library gets a private copy, and exports nothing but its own entry points.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ has_static_runtime)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND has_static_runtime AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  file(WRITE "${CMAKE_BINARY_DIR}/exports.map" "{ global: jaxops_*; local: *; };")
  add_link_options(
    -static-libstdc++ "LINKER:--version-script=${CMAKE_BINARY_DIR}/exports.map" LINKER:--gc-sections)
endif()

# ctypes loads these libraries. They use nothing of Python, so one wheel serves every version.
function(add_backend_library name backend)
  add_library(${name} SHARED ${ARGN})  # not MODULE: Zig 0.17 cannot link a macOS bundle
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so" NO_SONAME ON)
  if(SKBUILD_STATE STREQUAL "editable")
    set_target_properties(
      ${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/../_backends/${backend}")
  else()
    install(TARGETS ${name} DESTINATION jaxops/_backends/${backend})
  endif()
endfunction()

file(GLOB handlers CONFIGURE_DEPENDS cpu/*.cc)
list(FILTER handlers EXCLUDE REGEX "/(loops|sorter)\\.cc$")
add_backend_library(_native cpu ${handlers})

# The vector loops are compiled for each instruction set, and loops.cc also for each type. Small
# units keep the compiler's memory low, and spread over the cores.
function(add_loops source isa type)
  add_library(${isa}_${type} OBJECT ${source})
  target_compile_definitions(${isa}_${type} PRIVATE JAXOPS_ISA=${isa} JAXOPS_TYPE=${type})
  if(isa STREQUAL "avx2")
    target_compile_options(${isa}_${type} PRIVATE -mavx2 -mfma -mf16c)
  endif()
  target_link_libraries(_native PRIVATE ${isa}_${type})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" is_x86)
foreach(isa avx2 baseline)
  if(is_x86 OR isa STREQUAL "baseline")
    foreach(type F32 BF16 F16 F64 I32 I64)
      add_loops(cpu/loops.cc ${isa} ${type})
    endforeach()
    add_loops(cpu/sorter.cc ${isa} any)
  endif()
endforeach()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_backend_library(_launcher cuda cuda/launcher.cc)
  target_link_libraries(_launcher PRIVATE ${CMAKE_DL_LIBS})
endif()
