#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

namespace millrace {

/// The base of everything that the library throws. Messages give the cause, then the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A request that cannot be met. Nothing was changed.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// A file or a batch that is missing, damaged or does not fit the model.
class DataError : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// An image file that cannot be decoded. A Loader can be told to skip such rows.
class UnreadableImage : public DataError {
 public:
  using DataError::DataError;
};

/// A plan needs more memory than a device has free.
class OutOfMemory : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// A device or a vendor library failed. Objects that use the device can only be destroyed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// A loss or a gradient was not finite.
class NumericError : public Error {
 public:
  NumericError(const std::string& message, std::int64_t step) : Error(message), step_(step) {}

  /// The step at which it happened, counted from 1.
  [[nodiscard]] std::int64_t step() const { return step_; }

 private:
  std::int64_t step_;
};

/// Receives warnings, on the thread that called the library. An empty handler drops them.
using WarningHandler = std::function<void(const std::string&)>;

}  // namespace millrace
