# Compiler settings shared by every target.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# The build tree mirrors an installed prefix, so `sennit run` finds the provider in both.
set(CMAKE_INSTALL_LIBDIR lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-plt)
# Joining neighbouring loads of fields that were just stored one by one stalls the processor.
add_compile_options(-fno-tree-slp-vectorize)

# In a release, shared libraries are optimised across files when they are linked. Objects hold machine code as
# well, so programs link quickly, unless they set the property SENNIT_OPTIMISE_LINK.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_BUILD_TYPE STREQUAL Release AND SENNIT_LTO)
  set(is_library "$<NOT:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>>")
  set(optimised "$<OR:${is_library},$<BOOL:$<TARGET_PROPERTY:SENNIT_OPTIMISE_LINK>>>")
  add_compile_options("$<${optimised}:-flto;-ffat-lto-objects>")
  add_link_options("$<IF:${optimised},-flto=auto,-fno-lto>")
endif()

# The build type Sanitize is the quickest to compile that still runs the tests at a bearable speed.
set(CMAKE_C_FLAGS_SANITIZE "-Og -g1")
set(CMAKE_CXX_FLAGS_SANITIZE "-Og -g1")
# Fuzz is not optimised at all: a short run would not earn back the time that clang takes.
set(CMAKE_CXX_FLAGS_FUZZ "-g1")

if(SENNIT_WERROR)
  add_compile_options(-Werror)
endif()
if(SENNIT_SANITIZE)
  add_compile_options(-fsanitize=${SENNIT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SENNIT_SANITIZE})
  if(SENNIT_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    add_compile_options(-Wno-tsan) # Fences order memory shared with other processes, which TSan cannot see.
  endif()
endif()
