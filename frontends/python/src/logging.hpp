// Passes the library's log on to the `sennit` logger.
#pragma once

namespace sennit::python {

// These need the GIL.

void start_logging();
/// Delivers the lines that wait, on this thread.
void flush_log();

}  // namespace sennit::python
