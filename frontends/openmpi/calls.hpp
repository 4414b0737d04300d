// The functions of Open MPI's table for a PML. They take the lock themselves, unless they are given it.
#pragma once

#include "openmpi/request.hpp"

namespace sennit::openmpi {

// send.cpp
int send(const void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
         mca_pml_base_send_mode_t mode, ompi_communicator_t* comm);
int isend(const void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
          mca_pml_base_send_mode_t mode, ompi_communicator_t* comm, ompi_request_t** handle);
int isend_init(const void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
               mca_pml_base_send_mode_t mode, ompi_communicator_t* comm, ompi_request_t** handle);
/// Starts persistent sends and receives.
int start(std::size_t count, ompi_request_t** handles);

// receive.cpp
int recv(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag, ompi_communicator_t* comm,
         ompi_status_public_t* status);
int irecv(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
          ompi_communicator_t* comm, ompi_request_t** handle);
int irecv_init(void* buffer, std::size_t count, ompi_datatype_t* type, int rank, int tag,
               ompi_communicator_t* comm, ompi_request_t** handle);
int mrecv(void* buffer, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
          ompi_status_public_t* status);
int imrecv(void* buffer, std::size_t count, ompi_datatype_t* type, ompi_message_t** message,
           ompi_request_t** handle);

// probe.cpp
struct Probed {
  sennit_message* message;
  int rank;
  ompi_communicator_t* comm;  ///< The caller must release it.
};
/// Under the lock. Ends the handle of a matched probe.
Probed unwrap(ompi_message_t*& handle);
int probe(int rank, int tag, ompi_communicator_t* comm, ompi_status_public_t* status);
int iprobe(int rank, int tag, ompi_communicator_t* comm, int* found, ompi_status_public_t* status);
int mprobe(int rank, int tag, ompi_communicator_t* comm, ompi_message_t** message,
           ompi_status_public_t* status);
int improbe(int rank, int tag, ompi_communicator_t* comm, int* found, ompi_message_t** message,
            ompi_status_public_t* status);

// partitioned.cpp
/// Replaces the calls of Open MPI 5's own component, whose MPI_Parrived can answer too early.
void take_over_partitions();
/// Open MPI itself ends no partitioned request after a revocation.
void revoke_partitions(const ompi_communicator_t* comm) noexcept;

// copy.cpp
/// Copies as much as fits. Contiguous data may be on a device that Open MPI does not know.
void copy(Lock& lock, const Data& from, const Data& to);

// progress.cpp
/// Polls the links `rounds` times at most, and returns how many operations have ended.
int progress(unsigned rounds) noexcept;
/// One step of a wait. It gives the rest of Open MPI a turn unless something has ended here.
void keep_waiting() noexcept;
/// Waits for a request that the caller holds, and returns its error. `status` may be MPI_STATUS_IGNORE.
int await(ompi_request_t& request, ompi_status_public_t* status) noexcept;
/// Puts quicker ways for the usual requests before Open MPI's own waits, or takes them away again.
void take_over_waits();
void give_waits_back();

}  // namespace sennit::openmpi
