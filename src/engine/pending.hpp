#pragma once

#include "engine/operation_table.hpp"

namespace sennit::engine {

/// What an open request is, how far it has come, and what it waits for.
Pending describe(const OperationTable& operations, const Operation& request);

}  // namespace sennit::engine
