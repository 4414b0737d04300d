# Finds the GPU vendors' headers. Their libraries are loaded at run time, so nothing is linked.
# Makes the targets sennit_cuda_headers and sennit_hsa_headers, each only if its headers are there.
option(SENNIT_CUDA "Support CUDA memory if cuda.h is there" ON)
option(SENNIT_ROCM "Support ROCm memory if the HSA headers are there" ON)
set(SENNIT_CUDA_INCLUDE "" CACHE PATH "A folder with cuda.h, looked at before any CUDA toolkit")

if(SENNIT_CUDA)
  find_path(cuda_folder cuda.h NO_CACHE
            HINTS ${SENNIT_CUDA_INCLUDE} $ENV{CUDA_HOME}/include $ENV{CUDA_PATH}/include
            PATHS /usr/local/cuda/include /opt/cuda/include
            PATH_SUFFIXES nvidia/cuda_runtime/include) # NVIDIA's Python package, which pyproject.toml asks for.
endif()
if(cuda_folder)
  file(STRINGS ${cuda_folder}/cuda.h cuda_version REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
endif()
if(cuda_folder AND cuda_version GREATER_EQUAL 12010)
  add_library(sennit_cuda_headers INTERFACE)
  target_include_directories(sennit_cuda_headers SYSTEM INTERFACE ${cuda_folder})
  target_compile_definitions(sennit_cuda_headers INTERFACE SENNIT_HAVE_CUDA)
elseif(SENNIT_CUDA)
  message(WARNING "Building without CUDA: found no cuda.h of release 12.1 or later. "
                  "Run tools/cuda-headers FOLDER and set SENNIT_CUDA_INCLUDE to what it prints.")
endif()

if(SENNIT_ROCM)
  find_path(hsa_folder hsa/hsa_ext_amd.h NO_CACHE HINTS $ENV{ROCM_PATH}/include PATHS /opt/rocm/include)
endif()
if(hsa_folder)
  add_library(sennit_hsa_headers INTERFACE)
  target_include_directories(sennit_hsa_headers SYSTEM INTERFACE ${hsa_folder})
  target_compile_definitions(sennit_hsa_headers INTERFACE SENNIT_HAVE_ROCM)
elseif(SENNIT_ROCM)
  message(WARNING "Building without ROCm: found no hsa/hsa_ext_amd.h. Install libhsa-runtime-dev or set ROCM_PATH.")
endif()
