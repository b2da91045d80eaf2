#pragma once

#include <mpi.h>

#include <optional>
#include <span>

#include "core/peers.hpp"

namespace millrace::mpi {

/// Throws DeviceError unless `status` is success.
void check(int status, const char* call);

/// Whether all have ended.
[[nodiscard]] bool test_all(std::span<MPI_Request> requests);

/// MPI's state for one group. Opening and closing it block until all processes do. After a failure
/// it is never closed, because they never would.
struct Session {
  MPI_Comm work = MPI_COMM_NULL;
  MPI_Comm control = MPI_COMM_NULL;  ///< Separate, so its messages never queue behind work.
  core::Place place;
  bool owns_mpi = false;
};

[[nodiscard]] Session open_session(std::optional<int> communicator);
void close_session(Session& session);

}  // namespace millrace::mpi
