#include "backend/mpi/session.hpp"

#include <array>

#include "support/text.hpp"

namespace millrace::mpi {
namespace {

/// Returns whether it had to initialise MPI.
bool initialise(bool needs_programs_mpi) {
  int finalized = 0;
  int initialized = 0;
  int level = 0;
  MPI_Finalized(&finalized);
  MPI_Initialized(&initialized);
  if (finalized != 0) {
    support::fail("MPI was finalised and cannot start again; keep one group for all the training");
  }
  if (initialized != 0) {
    check(MPI_Query_thread(&level), "MPI_Query_thread");
    if (level < MPI_THREAD_MULTIPLE) {
      support::fail(
          "MPI was initialised for one thread, but a group calls it from its own; use "
          "MPI_Init_thread with MPI_THREAD_MULTIPLE");
    }
    return false;
  }
  if (needs_programs_mpi) {
    support::fail(
        "a communicator was given before MPI was initialised; call MPI_Init_thread first");
  }
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &level), "MPI_Init_thread");
  return true;
}

MPI_Comm duplicate(MPI_Comm original) {
  MPI_Comm copy = MPI_COMM_NULL;
  check(MPI_Comm_dup(original, &copy), "MPI_Comm_dup");
  check(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return copy;
}

}  // namespace

void check(int status, const char* call) {
  if (status != MPI_SUCCESS) {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    support::fail<DeviceError>("{} failed ({}); check the other ranks and the network", call,
                               text.data());
  }
}

bool test_all(std::span<MPI_Request> requests) {
  int ended = 0;
  check(
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &ended, MPI_STATUSES_IGNORE),
      "MPI_Testall");
  return ended != 0;
}

Session open_session(std::optional<int> communicator) {
  Session session{.owns_mpi = initialise(communicator.has_value())};
  MPI_Comm original = communicator ? MPI_Comm_f2c(*communicator) : MPI_COMM_WORLD;
  // Open MPI gives a null pointer for a handle that it does not know.
  if (original == MPI_COMM_NULL || original == MPI_Comm{}) {
    support::fail("{} stands for no communicator; give MPI_Comm_c2f of one that holds this process",
                  communicator.value_or(0));
  }
  session.work = duplicate(original);
  session.control = duplicate(original);
  check(MPI_Comm_rank(session.work, &session.place.index), "MPI_Comm_rank");
  check(MPI_Comm_size(session.work, &session.place.count), "MPI_Comm_size");
  return session;
}

void close_session(Session& session) {
  check(MPI_Comm_free(&session.control), "MPI_Comm_free");
  check(MPI_Comm_free(&session.work), "MPI_Comm_free");
  if (session.owns_mpi) {
    check(MPI_Finalize(), "MPI_Finalize");
  }
}

}  // namespace millrace::mpi
