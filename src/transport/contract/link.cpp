#include "transport/contract/link.hpp"

namespace sennit::transport {

Link::~Link() = default;

void Link::adopt_stream(const wire::StreamToken& /*token*/, os::Descriptor /*socket*/) {}

bool Link::tick(os::Time) { return false; }

}  // namespace sennit::transport
