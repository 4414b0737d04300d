# sennit_layer(FOLDER SOURCES file... USES target...)
#
# Makes the static library sennit_FOLDER (with "/" as "_") from the calling folder. Each layer has an include
# directory of its own that holds only a link to its folder, so a file can include just the layers that
# its target uses: an include that points up does not compile.
function(sennit_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES")
  string(REPLACE "/" "_" name ${folder})
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  get_filename_component(parent ${root}/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${folder} SYMBOLIC)

  add_library(sennit_${name} STATIC ${layer_SOURCES})
  # Most of the time to compile a file goes to the standard library's headers, so a layer reads them once.
  set_target_properties(sennit_${name} PROPERTIES UNITY_BUILD ${SENNIT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(sennit_${name} PUBLIC ${root})
  # The version script of each shared library decides what it exports.
  set_target_properties(sennit_${name} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_options(sennit_${name} PRIVATE -fno-semantic-interposition)
  set_property(GLOBAL APPEND PROPERTY SENNIT_LAYERS sennit_${name})
  target_link_libraries(sennit_${name} PUBLIC ${layer_USES})
endfunction()

# sennit_add_folders(PARENT)
#
# Adds every folder directly under PARENT that has a CMakeLists.txt.
function(sennit_add_folders parent)
  file(GLOB lists CONFIGURE_DEPENDS ${parent}/*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    get_filename_component(folder ${list} DIRECTORY)
    add_subdirectory(${folder})
  endforeach()
endfunction()
