# Open MPI's components have no stable interface, so there is a build for each set of its internal headers:
# those under each prefix in SENNIT_OPENMPI, and the system's.
set(SENNIT_OPENMPI "" CACHE STRING "Prefixes of further Open MPIs, configured with --with-devel-headers")

pkg_get_variable(system_headers ompi includedir)
set(candidates ${SENNIT_OPENMPI}) # This drops empty entries.
list(TRANSFORM candidates APPEND /include)
set(folder lib/sennit-openmpi)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/layers/openmpi)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/layers/openmpi/openmpi SYMBOLIC)
add_library(sennit_openmpi_variables INTERFACE)
target_include_directories(sennit_openmpi_variables INTERFACE ${PROJECT_BINARY_DIR}/layers/openmpi)
add_custom_target(sennit-openmpi)

# It links to no Open MPI, but finds the symbols of the one that loads it. It stays loaded, as the library does.
function(sennit_openmpi_file target name destination headers)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} PREFIX "" INSTALL_RPATH "$ORIGIN:$ORIGIN/../.."
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${destination})
  target_include_directories(${target} SYSTEM PRIVATE ${headers} ${headers}/openmpi)
  target_compile_definitions(${target} PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(${target} PRIVATE sennit_openmpi_variables ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  add_dependencies(sennit-openmpi ${target})
  install(TARGETS ${target} DESTINATION ${destination})
endfunction()

foreach(headers IN LISTS candidates system_headers)
  set(release "")
  if(EXISTS ${headers}/openmpi/ompi/mca/pml/pml.h)
    file(STRINGS ${headers}/mpi.h release REGEX "^#define OMPI_(MAJOR|MINOR|RELEASE)_VERSION ")
    list(TRANSFORM release REPLACE ".* " "")
    list(JOIN release . release)
  endif()
  if(NOT release MATCHES "^(4\\.1|5\\.0)\\." OR
     (release MATCHES ^5 AND NOT EXISTS ${headers}/openmpi/opal/mca/threads/pthreads))
    if(headers IN_LIST candidates)
      message(FATAL_ERROR "SENNIT_OPENMPI: ${headers} lacks the internal headers of Open MPI 4.1 or 5.0. "
                          "Configure Open MPI with --with-devel-headers.")
    endif()
    continue()
  elseif(TARGET sennit-pml-${release})
    continue()
  endif()
  message(STATUS "Building the component for Open MPI ${release}")
  if(NOT TARGET sennit-hook)
    sennit_openmpi_file(sennit-hook mca_hook_sennit ${folder} ${headers} hook.cpp)
  endif()
  sennit_openmpi_file(sennit-pml-${release} mca_pml_sennit ${folder}/${release} ${headers}
    communicator.cpp copy.cpp data.cpp layout.cpp network.cpp partitioned.cpp pml.cpp probe.cpp progress.cpp
    receive.cpp request.cpp send.cpp stream.cpp accumulate.cpp epochs.cpp osc.cpp target.cpp transfer.cpp window.cpp
    board.cpp coll.cpp collectives.cpp rows.cpp shared_pages.cpp)
  set_target_properties(sennit-pml-${release} PROPERTIES UNITY_BUILD ${SENNIT_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(sennit-pml-${release} PRIVATE sennit)
  # Open MPI wants a file for each component, and looks for its symbol in that file's libraries too.
  foreach(kind coll osc)
    sennit_openmpi_file(sennit-${kind}-${release} mca_${kind}_sennit ${folder}/${release} ${headers} component_file.c)
    target_compile_definitions(sennit-${kind}-${release} PRIVATE SENNIT_SYMBOL=mca_${kind}_sennit_component)
    target_link_libraries(sennit-${kind}-${release} PRIVATE sennit-pml-${release})
  endforeach()
endforeach()
