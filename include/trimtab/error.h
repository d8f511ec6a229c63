#pragma once

#include <stdexcept>

namespace trimtab {

/// Base of all that the engine throws. Thrown as it is for failures of the machine or the run.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file or setting that the user has to fix. The message says what, where and how.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A file of a checkpoint is missing, truncated or altered. On a rank that has only heard of it
/// from another, the message is empty.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

/// The machine could not supply the planned memory.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A collective failed: another rank is gone, or did not arrive in time.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

/// A program or plan broke a rule: a defect in the engine, never in the user's input.
class InvalidProgram : public Error {
 public:
  using Error::Error;
};

}  // namespace trimtab
