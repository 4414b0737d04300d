// A libcuda.so.1 that is too old for Sennit's back end. Like a GPU's, its memory faults on the processor.
#include <sys/mman.h>

extern "C" [[gnu::visibility("default")]] void* gpu_double_allocate(size_t size) {
  return mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
