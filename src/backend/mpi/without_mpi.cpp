#include "backend/mpi/mpi.hpp"
#include "support/text.hpp"

namespace millrace::mpi {

std::shared_ptr<core::Peers> join(std::optional<int> /*communicator*/,
                                  const ProcessOptions& /*options*/) {
  support::fail("this build has no MPI; install Open MPI and build again, or run one process");
}

}  // namespace millrace::mpi
