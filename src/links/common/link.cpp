#include "links/common/link.hpp"

namespace sennit::links {

Link::~Link() = default;

void Link::adopt_stream(const wire::StreamToken& /*token*/, os::Descriptor /*socket*/) {}

bool Link::tick(os::Time) { return false; }

}  // namespace sennit::links
