// Open MPI's internal headers, made fit for C++, and what differs between its releases 4.1 and 5.0.
#pragma once

#include <cstdint>
#include <new>
#include <utility>

#include "openmpi/config.hpp"

// One of them opens this bracket twice.
#undef BEGIN_C_DECLS
#undef END_C_DECLS
#define BEGIN_C_DECLS
#define END_C_DECLS
extern "C" {
// Each of these two comes before a header that converts pointers as only C may.
#include <opal/class/opal_hash_table.h>
#if OMPI_MAJOR_VERSION == 4
#include <opal/threads/thread_usage.h>
#undef OPAL_ATOMIC_COMPARE_EXCHANGE_STRONG_PTR
#define OPAL_ATOMIC_COMPARE_EXCHANGE_STRONG_PTR(word, expected, value)                           \
  __atomic_compare_exchange_n((void* volatile*)(word), expected, value, false, __ATOMIC_SEQ_CST, \
                              __ATOMIC_SEQ_CST)
#include <opal/mca/pmix/pmix.h>
#else
#define opal_hash_table_get_value_ptr(table, key, size, value) \
  opal_hash_table_get_value_ptr(table, key, size, (void**)(value))
#include <opal/mca/pmix/pmix-internal.h>
#endif

#include <ompi/communicator/communicator.h>
#include <ompi/datatype/ompi_datatype.h>
#include <ompi/mca/bml/base/base.h>
#include <ompi/mca/coll/coll.h>
#include <ompi/mca/pml/base/base.h>
#include <ompi/mca/pml/base/pml_base_bsend.h>
#include <ompi/mca/pml/base/pml_base_request.h>
#include <ompi/mca/pml/pml.h>
#include <ompi/message/message.h>
#include <ompi/runtime/mpiruntime.h>
#include <ompi/runtime/params.h>
#include <ompi/win/win.h>
#include <opal/datatype/opal_datatype_internal.h>
#include <opal/runtime/opal.h>
#if OMPI_MAJOR_VERSION >= 5
#include <ompi/mca/part/part.h>
#endif
}

#if OMPI_MAJOR_VERSION >= 5 && OPAL_ENABLE_FT_MPI
#define SENNIT_ULFM 1
#else
#define SENNIT_ULFM 0
#endif

#define SENNIT_COMPONENT(framework, major, minor) \
  { OMPI_MCA_BASE_VERSION_2_1_0(framework, major, minor, 0), .mca_component_name = "sennit" }

namespace sennit::openmpi {

/// Whether the job goes on after a rank has failed.
inline bool tolerant() {
#if SENNIT_ULFM
  return ompi_ftmpi_enabled;
#else
  return false;
#endif
}

/// What an operation with a lost peer fails with.
inline int peer_error() {
#if SENNIT_ULFM
  if (tolerant()) return MPI_ERR_PROC_FAILED;
#endif
  return MPI_ERR_OTHER;
}

/// What a receive fails with if its sender takes the message back. That has heard of a revocation, or of a
/// death that breaks a collective, sooner than we.
inline int withdrawal_error([[maybe_unused]] int tag) {
#if SENNIT_ULFM
  if (tolerant() && tag >= MPI_ANY_TAG) return MPI_ERR_REVOKED;
#endif
  return peer_error();
}

template <typename Object>
void release(Object* object) {
  OBJ_RELEASE(object);
}

/// As MPI says, it leaves the error alone.
inline void copy_status(const ompi_status_public_t& from, ompi_status_public_t* to) {
  if (to != MPI_STATUS_IGNORE)
    *to = {from.MPI_SOURCE, from.MPI_TAG, to->MPI_ERROR, from._cancelled, from._ucount};
}

/// An MPI error code on its way to Open MPI.
struct Failure {
  int code;
};

inline void check(int code) {
  if (code != OMPI_SUCCESS) [[unlikely]]
    throw Failure{code};
}

/// For a catch block.
[[gnu::cold, gnu::noinline]] inline int current_failure() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure.code;
  } catch (...) {
    return MPI_ERR_NO_MEM;
  }
}

template <auto function>
struct Entry;
template <typename... Arguments, int (*function)(Arguments...)>
struct Entry<function> {
  static int call(Arguments... arguments) noexcept try { return function(arguments...); } catch (...) {
    return current_failure();
  }
};
/// The function as C may call it.
template <auto function>
constexpr auto entry = &Entry<function>::call;

}  // namespace sennit::openmpi
